"""The shape of a model's reply to a conversation, and the parts that it is read into."""

import enum
from typing import Literal, NamedTuple

import attrs

from ..requests.structured import StructuredOutputsParams
from .conversation import ToolChoice
from .formats import ChatFormat, ReasoningFormat
from .messages import json_object


class Phase(enum.Enum):
    START = enum.auto()
    REASONING = enum.auto()
    ANSWER = enum.auto()


@attrs.frozen
class Reply:
    """Both the parser and the grammar of an answer are made from this."""

    format: ChatFormat
    phase: Phase = Phase.ANSWER
    """Where the prompt leaves off."""
    choice: ToolChoice = attrs.Factory(ToolChoice)
    structure: StructuredOutputsParams | None = None
    """What the text must match, after any reasoning."""

    @property
    def reasoning(self) -> ReasoningFormat | None:
        """None once the prompt has ruled it out."""
        return None if self.phase is Phase.ANSWER else self.format.reasoning

    @property
    def is_json_or_calls(self) -> bool:
        return bool(self.structure and (self.structure.json or self.structure.json_object))


@attrs.define(eq=False)
class Part:
    """A run of reasoning or of text, or one call. A call's text is its arguments, as JSON."""

    kind: Literal["reasoning", "content", "call"]
    name: str = ""
    id: str = ""
    pieces: list[str] = attrs.Factory(list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> dict[str, object] | None:
        """None if the call was cut off or is broken."""
        return json_object(self.text)


class Event(NamedTuple):
    """Parts never overlap: each starts, has its deltas and stops before the next starts."""

    step: Literal["start", "delta", "stop"]
    part: Part
    text: str = ""


def phase_after(form: ReasoningFormat | None, prompt: str, begun: str = "") -> Phase:
    """`begun` is the message that the model continues. Tags before that one are only text."""
    begun = begun.strip()
    if form is None or form.closing in begun:
        return Phase.ANSWER
    # A template may begin the reasoning itself, or switch it off by writing an empty one.
    before, opening = prompt.rstrip().removesuffix(begun).rstrip(), form.opening.strip()
    if begun.startswith(opening) or before.endswith(opening):
        return Phase.REASONING
    closed = before.endswith(form.closing) and not form.channels
    return Phase.ANSWER if begun or closed else Phase.START
