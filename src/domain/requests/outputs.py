"""What requests give back, whole or as it comes."""

from collections.abc import Iterable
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


TokenLogprobs = dict[int, Logprob]
"""One position: the token that stands there comes first, then the likeliest ones."""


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


def join_deltas(
    deltas: Iterable[OutputDelta], prompt: str | None, prompt_token_ids: Iterable[int]
) -> RequestOutput:
    """One request's whole output. It is made of its stream, so the two cannot differ."""
    answers: dict[int, list[OutputDelta]] = {}
    for delta in deltas:
        answers.setdefault(delta.index, []).append(delta)
    first = answers[0][0]
    return RequestOutput(
        request_id=first.request_id,
        prompt=prompt,
        prompt_token_ids=list(prompt_token_ids),
        outputs=[_join_completion(answers[index]) for index in sorted(answers)],
        prompt_logprobs=first.prompt_logprobs,
        num_cached_tokens=first.num_cached_tokens,
    )


def _join_completion(deltas: list[OutputDelta]) -> CompletionOutput:
    scored = deltas[0].logprobs is not None
    return CompletionOutput(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[step for delta in deltas for step in delta.logprobs or ()] if scored else None,
        finish_reason=deltas[-1].finish_reason,
        stop_reason=deltas[-1].stop_reason,
    )
