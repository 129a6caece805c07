"""Printing an answer as it comes, and then its speed."""

import re
import sys
import time
from collections.abc import Callable

from ..domain import CompletionOutput, HexinferError, OutputDelta
from ..domain.requests.outputs import join_deltas
from ..engine import Engine, Request

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ENDINGS = {"length": ", cut at the length limit", None: ", stopped"}


def show(text: str, end: str = "\n") -> None:
    """A terminal would obey the control characters in a model's text."""
    print(_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end=end, flush=True)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def stream_answer(
    engine: Engine, request: Request, *, echo: bool = True, stopped: Callable[[], bool] = bool
) -> CompletionOutput:
    """`stopped` is asked after each step. A stopped answer has no finish reason."""
    deltas: list[OutputDelta] = []
    times, request_id = [time.perf_counter()], engine.add(request)
    try:
        while engine.unfinished and not stopped():
            for delta in engine.step():
                if delta.finish_reason == "error":
                    raise HexinferError(str(delta.stop_reason))
                deltas.append(delta)
                times.append(time.perf_counter())
                if echo:
                    show(delta.text, end="")
    finally:
        engine.abort(request_id)
    if echo:
        show("")
    if not deltas:
        say("[stopped]")
        return CompletionOutput(0)
    answer = join_deltas(deltas, request.text, request.token_ids).outputs[0]
    prompt, count = len(request.token_ids) - deltas[0].num_cached_tokens, len(answer.token_ids)
    report = f"prompt: {prompt} tokens, {prompt / (times[1] - times[0]):.0f}/s"
    report += f"; answer: {count} tokens"
    if len(deltas) > 1:
        report += f", {(count - len(deltas[0].token_ids)) / (times[-1] - times[1]):.1f}/s"
    say(f"[{report}{_ENDINGS.get(answer.finish_reason, '')}]")
    return answer
