"""What a route that generates hands to the part that runs it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import attrs

from ..domain import OutputDelta
from ..engine import Request
from .http.errors import ApiError
from .schema import GenerationBody, JsonObject

Deltas = Sequence[tuple[int, OutputDelta]]
"""Each with the index of its answer, counting `n` for each prompt."""


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int


class Writer(Protocol):
    """An API's spelling of an answer: one object, or else a stream of events."""

    def whole(self, deltas: Deltas, usage: Usage) -> JsonObject: ...

    def opening(self) -> Iterable[JsonObject]: ...

    def events(self, deltas: Deltas, usage: Usage) -> Iterable[JsonObject]: ...

    def keep_alive(self, usage: Usage) -> Iterable[JsonObject]:
        """If the API has no event for it, a comment is sent."""

    def closing(self, usage: Usage) -> Iterable[JsonObject]: ...

    def failure(self, error: ApiError) -> Iterable[JsonObject]: ...


@attrs.frozen(kw_only=True)
class Job:
    body: GenerationBody
    requests: Sequence[Request]
    writer: Writer
    fields: JsonObject = attrs.Factory(dict)
    """Added to an answer that is not streamed."""
    shows_prompt: bool = False
    """Whether each answer repeats its prompt's tokens."""
    counts_completions: bool = True
    """False if only the prompt was asked for, though the engine always samples a token."""
    abandon: Callable[[], None] = lambda: None
    """Called if it is stopped before its end."""

    @property
    def n(self) -> int:
        return self.requests[0].params.n
