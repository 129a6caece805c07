"""The `generate` and `chat` commands."""

import contextlib
import json
import sys
import time
from typing import Annotated, Any

import attrs
import typer

from ..domain import CompletionOutput, EngineOptions, HexinferError, RequestError, SamplingParams
from ..domain.requests.outputs import join_deltas
from ..engine import Request
from ..llm import LLM
from ..wiring.build import follow_if_asked
from .options import JsonFlag, ModelArgument, with_engine_options
from .text import decoded

_MaxTokens = Annotated[int, typer.Option(help="The most tokens in an answer.")]
_Temperature = Annotated[
    float | None, typer.Option(help="0 is greedy. By default the model's suggestion, else 0.")
]
_TopP = Annotated[float | None, typer.Option(help="Sample from this share of the probability.")]
_TopK = Annotated[int | None, typer.Option(help="Sample from this many tokens.")]
_System = Annotated[str | None, typer.Option(help="A system message for the conversation.")]


@with_engine_options
def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - for standard input.")],
    *,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user's message.")
    ] = False,
    system: _System = None,
    max_tokens: _MaxTokens = 256,
    temperature: _Temperature = None,
    top_p: _TopP = None,
    top_k: _TopK = None,
    stop: Annotated[list[str] | None, typer.Option(help="End at this text. Repeatable.")] = None,
    as_json: JsonFlag = False,
    options: dict[str, Any],
) -> None:
    """Stream the answer to one prompt."""
    follow_if_asked(model, EngineOptions.from_keywords(options))  # the prompt is for rank 0 alone
    text = decoded(sys.stdin.buffer.read()) if prompt == "-" else prompt
    if not text:
        raise RequestError("The prompt is empty. Give some text.")
    chosen = _checked(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        stop=stop,
        logprobs=0 if as_json else None,
    )
    llm = LLM(model, **options)
    params = _params(llm, chosen)
    if chat or system:
        request = llm.engine.prepare_chat([*_opening(system), _message("user", text)], params)
    else:
        request = llm.engine.prepare(text, params)
    answer = _answer(llm, request, echo=not as_json)
    if as_json:
        steps = zip(answer.token_ids, answer.logprobs or (), strict=True)
        result = {
            "text": answer.text,
            "token_ids": answer.token_ids,
            "logprobs": [step[token].logprob for token, step in steps],
            "finish_reason": answer.finish_reason,
        }
        print(json.dumps(result))


@with_engine_options
def chat(
    model: ModelArgument,
    *,
    system: _System = None,
    max_tokens: _MaxTokens = 1024,
    temperature: _Temperature = None,
    top_p: _TopP = None,
    top_k: _TopK = None,
    options: dict[str, Any],
) -> None:
    """Hold a conversation in the terminal."""
    chosen = _checked(max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k)
    llm = LLM(model, **options)
    params, history = _params(llm, chosen), _opening(system)
    llm.engine.prepare_chat([_message("user", "Hello")], params)  # refuses a model with no template
    print("/clear starts afresh. Ctrl-C stops an answer. /exit or Ctrl-D leaves.", file=sys.stderr)
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/clear":
            history = _opening(system)
        elif line:
            asked = [*history, _message("user", line)]
            try:
                answer = _answer(llm, llm.engine.prepare_chat(asked, params), echo=True)
                history = [*asked, _message("assistant", answer.text)]
            except RequestError as error:
                print(f"error: {error} /clear starts afresh.", file=sys.stderr)
            except KeyboardInterrupt:
                print("\n(stopped, and left out of the conversation)", file=sys.stderr)


def _read_line() -> str | None:
    try:
        if sys.stdin.isatty() and sys.stdout.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (importing it gives input() editing and history)
            return input("> ").strip()
    except EOFError:
        return None
    line = sys.stdin.buffer.readline()
    return decoded(line).strip() if line else None


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _opening(system: str | None) -> list[dict[str, str]]:
    return [_message("system", system)] if system else []


def _checked(**settings: object) -> dict[str, object]:
    """The settings that were given. A bad one is refused before the model loads."""
    given = {name: value for name, value in settings.items() if value is not None}
    SamplingParams.from_keywords(given)
    return given


def _params(llm: LLM, chosen: dict[str, object]) -> SamplingParams:
    try:
        suggested = llm.engine.default_params
    except HexinferError:
        if "temperature" not in chosen:
            raise
        suggested = SamplingParams()  # the user's own sampling replaces one that hexinfer lacks
    greedy = suggested == SamplingParams() and not chosen.keys() & {"top_p", "top_k"}
    base = attrs.asdict(suggested) | ({"temperature": 0} if greedy else {})
    return SamplingParams.from_keywords(base | chosen)


def _answer(llm: LLM, request: Request, *, echo: bool) -> CompletionOutput:
    deltas, times = [], [time.perf_counter()]
    with contextlib.closing(llm.stream(request)) as stream:
        for delta in stream:
            deltas.append(delta)
            times.append(time.perf_counter())
            if echo:
                print(delta.text, end="", flush=True)
    if echo:
        print(flush=True)
    answer = join_deltas(deltas, request.text, request.token_ids).outputs[0]
    prompt, count = len(request.token_ids) - deltas[0].num_cached_tokens, len(answer.token_ids)
    report = (
        f"[prompt: {prompt} tokens, {prompt / (times[1] - times[0]):.0f}/s; answer: {count} tokens"
    )
    if count > 1:
        report += f", {(count - 1) / (times[-1] - times[1]):.1f}/s"
    cut = ", cut at the length limit" if answer.finish_reason == "length" else ""
    print(f"{report}{cut}]", file=sys.stderr)
    return answer
