"""The `plan` command."""

import contextlib
import json
import sys
from collections.abc import Mapping
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..domain import EngineOptions, Plan
from ..domain.planning.decode_speed import assumed_bandwidth, decode_bytes, format_limit
from ..domain.planning.plan import MEMORY_TERMS
from ..domain.units import format_bytes
from ..wiring import plan_model
from .options import JsonFlag, ModelArgument, with_engine_options

_BAR_WIDTH = 80
# A letter as well as a colour, so that the bar reads the same in a log.
_MARKS = {
    "weights": ("W", "blue"),
    "activations": ("A", "magenta"),
    "overhead": ("O", "yellow"),
    "graphs": ("G", "cyan"),
    "draft": ("D", "red"),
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
    # Whatever a plugin prints is not part of the result.
    with contextlib.redirect_stdout(sys.stderr):
        made = plan_model(model, EngineOptions.from_keywords(options), profile=profile)
    if as_json:
        speed = {} if made.model.pooling else {"decode_bytes_per_token": decode_bytes(made)}
        print(json.dumps(made.as_json() | speed, indent=2))
        return
    console = Console(highlight=False, markup=False, emoji=False)
    requested, total = made.memory.requested, made.memory.total
    size, whose = made.options.world_size, "the first" if made.stage.count > 1 else "each"
    ranks, each = (f", as {size} ranks", f" of {whose} rank") if size > 1 else ("", "")
    if (replicas := made.options.data_parallel_size) > 1:
        ranks += f", in each of {replicas} replicas"
    console.print(f"{made.model.architecture} on {made.device.name}{ranks}\n", style="bold")
    console.print(_decisions(made))
    console.print(
        f"\nMemory{each}: {format_bytes(requested.value)} of {format_bytes(total)} "
        f"({requested.reason})",
        style="bold",
    )
    sizes = {term: getattr(made.memory.footprint, term) for term in MEMORY_TERMS}
    if not made.draft:
        del sizes["draft"]
    if made.model.pooling:
        del sizes["graphs"]
    else:
        sizes["kv_cache"] = made.memory.kv_cache
    sizes["not used"] = total - sum(sizes.values())
    console.print(_bar(sizes, min(console.width, _BAR_WIDTH) - 2), _legend(made, sizes), sep="\n")
    if not made.model.pooling:
        _print_decoding(console, made)
    notes = Table.grid(padding=(0, 1))
    for note in made.notes:
        notes.add_row("note:", Text(note), style="yellow")
    if made.notes:
        console.print("", notes)


def _print_decoding(console: Console, made: Plan) -> None:
    sequences = f"{made.full_sequences:,} full-length sequence{'s' * (made.full_sequences != 1)}"
    console.print(f"\nThe cache holds {made.kv_tokens:,} tokens: {sequences}.")
    if made.cache_groups.bundled:
        console.print(_kinds(made))
    console.print(f"One sequence decodes {format_limit(made)} {assumed_bandwidth(made)}.")


def _decisions(made: Plan) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(style="bold", max_width=20, overflow="fold")
    table.add_column(style="dim", overflow="fold")
    sizes = {"max_model_len": made.memory.max_model_len}
    if made.state_bytes:
        sizes["max_num_seqs"] = made.max_num_seqs
    for name, decision in {**made.decisions, **sizes}.items():
        table.add_row(name, Text(str(decision.value)), Text(decision.reason))
    return table


def _kinds(made: Plan) -> Table:
    table = Table.grid(padding=(0, 2))
    for window, layers, per_token, per_sequence in made.kv_kinds:
        table.add_row(
            f"window of {window:,}" if window else "whole history",
            Text(f"{layers} layer{'s' * (layers != 1)}", justify="right"),
            Text(f"{per_token:,} bytes a token", justify="right"),
            Text(f"{format_bytes(per_sequence)} a sequence", justify="right"),
        )
    if made.state_bytes:
        each = Text(f"{format_bytes(made.state_bytes)} a sequence", justify="right")
        table.add_row("recurrent state", "", "", each)
    return table


def _bar(sizes: Mapping[str, int], width: int) -> Text:
    """Every term that is not 0 shows, and the largest gives up the cells for that."""
    total = sum(sizes.values())
    cells = {name: max(size > 0, round(size / total * width)) for name, size in sizes.items()}
    cells[max(cells, key=cells.__getitem__)] += width - sum(cells.values())
    pieces = ((_MARKS[name][0] * count, _MARKS[name][1]) for name, count in cells.items())
    return Text.assemble("[", *pieces, "]")


def _legend(made: Plan, sizes: Mapping[str, int]) -> Table:
    measured = made.memory.footprint.measured
    remarks = {term: "measured" if term in measured else "estimated" for term in MEMORY_TERMS}
    remarks["kv_cache"] = f"{made.kv_bytes_per_token:,} bytes a token"
    if not made.counts_graph_memory:
        remarks["graphs"] = "this device cannot measure them" if made.graphs else "they are off"
    legend = Table.grid(padding=(0, 2))
    for name, size in sizes.items():
        amount = Text(format_bytes(size), justify="right")
        legend.add_row(Text(*_MARKS[name]), name, amount, Text(remarks.get(name, ""), "dim"))
    return legend
