"""The envelope that chat and completions put around their choices."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import attrs

from ...domain import OutputDelta
from ...engine import Request
from ..http.errors import ApiError
from ..http.json_pieces import LargeItems
from ..job import Deltas, Usage
from ..schema import JsonObject
from .schema import SamplingBody


class ChoiceWriter(Protocol):
    def write(self, delta: OutputDelta) -> JsonObject | None:
        """The choice for one chunk, or None if there is nothing to show yet.

        For an answer that is not streamed it is called once, with all the deltas joined.
        """


def envelope(prefix: str, kind: str, model: str) -> JsonObject:
    identifier = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}


@attrs.define
class ChoicesWriter:
    _body: SamplingBody
    _requests: Sequence[Request]
    _writers: Sequence[ChoiceWriter]
    """`n` for each request, in order."""
    _envelope: JsonObject
    _describe_prompt: Callable[[OutputDelta], JsonObject] | None = None
    """More fields beside `choices`, sent once."""
    _counts_completions: bool = True
    _sent: dict[int, int] = attrs.Factory(dict)

    def whole(self, deltas: Deltas, usage: Usage) -> JsonObject:
        answers: list[list[OutputDelta]] = [[] for _ in self._writers]
        for index, delta in deltas:
            answers[index].append(delta)
        choices = map(lambda writer, each: writer.write(_joined(each)), self._writers, answers)
        fields = {"choices": LargeItems(choices), "usage": _usage(usage)}
        return self._envelope | fields | self._description(answers[0][0])

    def events(self, deltas: Deltas, usage: Usage) -> Iterator[JsonObject]:
        options = self._body.stream_options
        for index, delta in deltas:
            sent = self._sent[index] = self._sent.get(index, 0) + self._counts_completions
            if (choice := self._writers[index].write(delta)) is None:
                continue
            chunk = self._envelope | {"choices": LargeItems([choice])} | self._description(delta)
            if options.include_usage and options.continuous_usage_stats:
                chunk["usage"] = _counts(len(self._requests[index // self._body.n].token_ids), sent)
            yield chunk

    def opening(self) -> Iterable[JsonObject]:
        return ()

    def keep_alive(self, usage: Usage) -> Iterable[JsonObject]:
        return ()

    def closing(self, usage: Usage) -> Iterator[JsonObject]:
        if self._body.stream_options.include_usage:
            yield self._envelope | {"choices": [], "usage": _usage(usage)}

    def failure(self, error: ApiError) -> Iterator[JsonObject]:
        yield error.openai_body

    def _description(self, first: OutputDelta) -> JsonObject:
        describe, self._describe_prompt = self._describe_prompt, None
        return describe(first) if describe else {}


def _counts(prompt: int, answers: int) -> JsonObject:
    return {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}


def _usage(usage: Usage) -> JsonObject:
    details = {"prompt_tokens_details": {"cached_tokens": usage.cached}}
    return _counts(usage.prompt, usage.completion) | details


def _joined(deltas: Sequence[OutputDelta]) -> OutputDelta:
    return attrs.evolve(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[step for delta in deltas for step in delta.logprobs or ()],
        prompt_logprobs=deltas[0].prompt_logprobs,
    )
