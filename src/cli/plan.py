"""The `plan` command."""

import json
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..domain import EngineOptions, Plan
from ..domain.plan import MEMORY_TERMS
from ..domain.units import format_bytes
from ..wiring import plan_model
from .options import JsonFlag, ModelArgument, with_engine_options

_BAR_WIDTH = 60
# A letter as well as a colour, so that the bar reads the same in a log.
_MARKS = {
    "weights": ("W", "blue"),
    "activations": ("A", "magenta"),
    "overhead": ("O", "yellow"),
    "graphs": ("G", "cyan"),
    "kv_cache": ("K", "green"),
    "not used": (".", "dim"),
}


@with_engine_options
def plan(
    model: ModelArgument,
    *,
    profile: Annotated[
        str | None,
        typer.Option(help="Plan for a named device, such as h100, or a `doctor --json` file."),
    ] = None,
    as_json: JsonFlag = False,
    options: dict[str, object],
) -> None:
    """Show every decision and the memory budget, without reading any weight."""
    made = plan_model(model, EngineOptions.from_keywords(options), profile=profile)
    if as_json:
        print(json.dumps(made.as_json(), indent=2))
        return
    console = Console(highlight=False, markup=False)
    console.print(f"{made.model.architecture} on {made.device.name}\n", style="bold")
    console.print(_decisions(made))
    requested = made.memory.requested
    console.print(
        f"\nMemory: {format_bytes(requested.value)} of {format_bytes(made.memory.total)} "
        f"({requested.reason})"
    )
    console.print(*_memory(made), sep="\n")
    console.print(
        f"\nThe cache holds {made.kv_tokens:,} tokens at {made.kv_bytes_per_token:,} bytes each: "
        f"{made.full_sequences:,} full-length sequences."
    )
    for note in made.notes:
        console.print(f"note: {note}", style="yellow")


def _decisions(made: Plan) -> Table:
    table = Table.grid(padding=(0, 2))
    for name, decision in {**made.decisions, "max_model_len": made.memory.max_model_len}.items():
        table.add_row(name, Text(str(decision.value), "bold"), Text(decision.reason, "dim"))
    return table


def _memory(made: Plan) -> tuple[Text, Table]:
    memory = made.memory
    sizes = {term: getattr(memory.footprint, term) for term in MEMORY_TERMS}
    sizes["kv_cache"] = memory.kv_cache
    sizes["not used"] = memory.total - sum(sizes.values())
    bar, legend = Text("["), Table.grid(padding=(0, 2))
    for name, size in sizes.items():
        letter, style = _MARKS[name]
        bar.append(letter * max(size > 0, round(size / memory.total * _BAR_WIDTH)), style)
        how = "measured" if name in memory.footprint.measured else "estimated"
        source = Text(how if name in MEMORY_TERMS and size else "", "dim")
        legend.add_row(Text(letter, style), name, Text(format_bytes(size), justify="right"), source)
    return bar.append("]"), legend
