"""What requests give back, whole or as it comes."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal

import attrs

FinishReason = Literal["stop", "length", "error", "abort"]
"""With `error`, the cause is in `stop_reason`. Only `AsyncLLM.abort` gives `abort`."""


@attrs.frozen
class Logprob:
    """A token's log-probability under the model itself, before temperature or any penalty."""

    logprob: float
    rank: int
    decoded_token: str


TokenLogprobs = Mapping[int, Logprob]
"""One position: the token that stands there comes first, then the likeliest ones."""


class PackedLogprobs(TokenLogprobs):
    """It makes each `Logprob` as it is read. Kept, so many would bring on full collections."""

    __slots__ = ("_packed", "_spell")

    def __init__(self, packed: bytes, spell: Callable[[int], str]) -> None:
        """An int32 rank, and then pairs of an int32 token and its float32 log-probability.

        The position's own token comes first, and then the likeliest, which may have it too.
        """
        self._packed, self._spell = packed, spell

    def __getitem__(self, token: int) -> Logprob:
        rank, tokens = self._integers()
        if token not in tokens:
            raise KeyError(token)
        place = tokens.index(token)
        [logprob] = struct.unpack_from("f", self._packed, 8 + 8 * place)
        return Logprob(logprob, place or rank, self._spell(tokens[place]))

    def __iter__(self) -> Iterator[int]:
        return iter(dict.fromkeys(self._integers()[1]))

    def __len__(self) -> int:
        return len({*self._integers()[1]})

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[object, ...]:
        """A copy is a plain dict, which needs no tokenizer."""
        return dict, (dict(self),)

    def _integers(self) -> tuple[int, list[int]]:
        words = memoryview(self._packed).cast("i")
        return words[0], words[1::2].tolist()


@attrs.define(kw_only=True)
class OutputDelta:
    """What one step added to one of a request's `n` answers."""

    request_id: str
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    """On the first delta of answer 0."""
    num_cached_tokens: int = 0
    scheduled_at: float = attrs.field(default=0.0, eq=False, repr=False)
    """When the answer first left the queue, by `time.monotonic`."""
    finished: bool = False
    """Whether this is the last delta of the whole request."""


@attrs.frozen
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, unless the length limit cut it off."""


@attrs.define
class CompletionOutput:
    index: int
    text: str = ""
    """All that the model wrote. A chat's is also taken apart into the last three fields."""
    token_ids: list[int] = attrs.Factory(list)
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = attrs.Factory(list)

    @property
    def message(self) -> dict[str, object]:
        """The answer as the next message of its conversation."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        parts = {"reasoning": self.reasoning, "tool_calls": calls}
        content = self.text if self.content is None else self.content
        return {"role": "assistant", "content": content} | {k: v for k, v in parts.items() if v}

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(step[t].logprob for t, step in zip(self.token_ids, self.logprobs, strict=True))


@attrs.define(kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    num_cached_tokens: int = 0
    finished: bool = True
    """False while `AsyncLLM.generate` has more to yield."""


class OutputJoiner:
    """One request's whole output. It is made of its stream, so the two cannot differ."""

    def __init__(self) -> None:
        self._answers: dict[int, tuple[OutputDelta, CompletionOutput, list[str]]] = {}

    def add(self, delta: OutputDelta) -> None:
        if delta.index not in self._answers:
            answer = CompletionOutput(delta.index, logprobs=None if delta.logprobs is None else [])
            self._answers[delta.index] = (delta, answer, [])
        _, answer, texts = self._answers[delta.index]
        texts.append(delta.text)
        answer.token_ids += delta.token_ids
        if answer.logprobs is not None:
            answer.logprobs += delta.logprobs or ()
        answer.finish_reason, answer.stop_reason = delta.finish_reason, delta.stop_reason

    def output(self, prompt: str | None, prompt_token_ids: Iterable[int]) -> RequestOutput:
        for _, answer, texts in self._answers.values():
            answer.text = "".join(texts)
        first = self._answers[0][0]
        return RequestOutput(
            request_id=first.request_id,
            prompt=prompt,
            prompt_token_ids=list(prompt_token_ids),
            outputs=[self._answers[index][1] for index in sorted(self._answers)],
            prompt_logprobs=first.prompt_logprobs,
            num_cached_tokens=first.num_cached_tokens,
        )


def join_deltas(
    deltas: Iterable[OutputDelta], prompt: str | None, prompt_token_ids: Iterable[int]
) -> RequestOutput:
    joiner = OutputJoiner()
    for delta in deltas:
        joiner.add(delta)
    return joiner.output(prompt, prompt_token_ids)
