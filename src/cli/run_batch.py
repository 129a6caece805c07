"""The `run-batch` command."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..adapters.io.progress import terminal_progress
from ..domain import EngineOptions, HexinferError
from ..domain.units import parse_bytes
from ..server.settings import MAX_BODY_BYTES_WITH_IMAGES, ServerSettings
from ..wiring import build_any_engine
from ..wiring.build import follow_if_asked
from . import answering
from .flag import flag
from .listening import MaxBodyBytes
from .options import ModelArgument, with_engine_options
from .streaming import say

if TYPE_CHECKING:
    from ..server.batch.input_file import Line, LineError
    from ..server.batch.ledger import Ledger

_ERRORS_SHOWN = 3
_SECONDS_BETWEEN_COUNTS = 10
_INTERRUPTED = 130


@with_engine_options
def run_batch(
    model: ModelArgument,
    *,
    input_file: Annotated[Path, flag("Requests, one on each line.", "--input-file", "-i")],
    output_file: Annotated[
        Path, flag("Their results. If it exists, the run goes on from it.", "--output-file", "-o")
    ],
    served_model_name: answering.ModelNames = None,
    lora_modules: answering.LoraModules = None,
    chat_template: answering.ChatTemplate = None,
    default_chat_template_kwargs: answering.TemplateVariables = "",
    tool_call_parser: answering.ToolCallParser = None,
    reasoning_parser: answering.ReasoningParser = None,
    generation_config: answering.GenerationConfig = "auto",
    override_generation_config: answering.SamplingOverrides = "",
    max_body_bytes: MaxBodyBytes = f"{MAX_BODY_BYTES_WITH_IMAGES >> 20}MiB",
    options: dict[str, object],
) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    settings = ServerSettings(
        model=model,
        names=served_model_name or [model],
        lora_modules=answering.lora_modules(lora_modules),
        chat_template=chat_template,
        chat_template_kwargs=default_chat_template_kwargs,
        tool_call_parser=tool_call_parser or None,
        reasoning_parser=reasoning_parser or None,
        use_generation_config=generation_config != "vllm",
        sampling_overrides=override_generation_config,
        max_body_bytes=parse_bytes("--max-body-bytes", max_body_bytes),
        # No line is turned away: the runner bounds how many are open.
        max_queue_length=sys.maxsize,
        max_store_bytes=0,
    )
    options["enable_lora"] = options["enable_lora"] or bool(lora_modules)
    engine_options = EngineOptions.from_keywords(options)
    follow_if_asked(model, engine_options)

    from ..server.batch.ledger import open_ledger

    name = _weights_name(settings)
    try:
        with open_ledger(input_file, output_file, name, settings.max_body_bytes) as ledger:
            if ledger.done:
                say(f"{output_file} has {_counts(ledger)}.")
            # Ranks that torchrun started wait for an engine, whatever is left to do.
            if ledger.done < ledger.total or engine_options.world_size > 1:
                _run(ledger, settings, engine_options)
    except OSError as error:
        path = error.filename or output_file
        raise HexinferError(f"Cannot use {path}: {error.strerror or error}.") from None
    say(f"Finished: {_counts(ledger)}.")


def _weights_name(settings: ServerSettings) -> str:
    """A run goes on only from the results of the same model and adapters."""
    loras = (f"{x.lora_name}={os.path.normpath(x.lora_path)}" for x in settings.lora_modules)
    return " + ".join([os.path.normpath(settings.model), *sorted(loras)])


def _run(ledger: "Ledger", settings: ServerSettings, options: EngineOptions) -> None:
    from ..server.app import build_app, driven
    from ..server.batch.runner import run_lines

    try:
        built = build_any_engine(settings.model, options, loras=settings.lora_modules)
        with (
            contextlib.closing(driven(built)) as engine,
            terminal_progress("Answering", ledger.total - ledger.done) as advance,
        ):
            # One batch runs, and one waits to take the places that fall free.
            at_once = 2 * built.plan.limits.sequences
            app = build_app(engine, settings)
            asyncio.run(run_lines(app, ledger, at_once, _Reporter(ledger, advance)))
    except KeyboardInterrupt:
        say(f"Stopped with {_counts(ledger)}. The same command goes on from here.")
        raise typer.Exit(_INTERRUPTED) from None


class _Reporter:
    """Moves the bar or, in a log, writes the counts now and then. It shows the first errors."""

    def __init__(self, ledger: "Ledger", advance: Callable[[int], None]) -> None:
        self._ledger, self._advance = ledger, advance
        self._errors, self._counted = 0, time.monotonic()

    def __call__(self, line: "Line", error: "LineError | None") -> None:
        self._advance(1)
        if error and self._errors < _ERRORS_SHOWN:
            self._errors += 1
            shown = "".join(c if c.isprintable() else " " for c in str(error))
            say(f"note: Line {line.number}: {shown}")
        if time.monotonic() > self._counted + _SECONDS_BETWEEN_COUNTS and not sys.stderr.isatty():
            self._counted = time.monotonic()
            say(_counts(self._ledger))


def _counts(ledger: "Ledger") -> str:
    return (
        f"results for {ledger.done:,} of {ledger.total:,} lines, {ledger.failed:,} of them errors"
    )
