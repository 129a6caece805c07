"""What a route that generates hands to the part that runs it."""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Protocol

import attrs

from ..domain import OutputDelta
from ..engine import Request
from .openai.schema import JsonObject, SamplingBody


class ChoiceWriter(Protocol):
    def write(self, delta: OutputDelta) -> JsonObject | None:
        """The choice for one chunk, or None if there is nothing to show yet.

        For an answer that is not streamed it is called once, with all the deltas joined.
        """


@attrs.frozen(kw_only=True)
class Job:
    body: SamplingBody
    requests: Sequence[Request]
    writers: Sequence[ChoiceWriter]
    """`n` for each request, in order."""
    envelope: JsonObject
    """The fields that stand beside `choices`."""
    describe_prompt: Callable[[OutputDelta], JsonObject] = lambda first: {}
    """More such fields, sent once."""
    counts_completions: bool = True
    """False if only the prompt was asked for, though the engine always samples a token."""
    abandon: Callable[[], None] = lambda: None
    """Called if it is stopped before its end."""


def envelope(prefix: str, kind: str, model: str) -> JsonObject:
    identifier = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}
