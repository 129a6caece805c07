"""Telling a model's reasoning from its answer, as the text comes."""

import enum

THINK_TAGS = ("<think>", "</think>")
REASONING_PARSERS = {"qwen3": False, "deepseek_r1": True}
"""Whether such a model may reason without writing the opening tag."""


class Phase(enum.Enum):
    START = enum.auto()
    REASONING = enum.auto()
    ANSWER = enum.auto()


def phase_after(prompt: str, begun: str = "") -> Phase:
    """`begun` is the message that the model continues. Tags before that one are only text."""
    opening, closing = THINK_TAGS
    begun = begun.strip()
    # A template may begin the reasoning itself, or switch it off by writing an empty one.
    before = prompt.rstrip().removesuffix(begun).rstrip()
    if closing in begun:
        return Phase.ANSWER
    if begun.startswith(opening) or before.endswith(opening):
        return Phase.REASONING
    return Phase.ANSWER if begun or before.endswith(closing) else Phase.START


def split_at(text: str, marker: str) -> tuple[str, bool, str]:
    """Like `str.partition`, but with no marker found, the last part is what may yet become one."""
    before, found, after = text.partition(marker)
    if found:
        return before, True, after
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    cut = next((start for start in starts if marker.startswith(text[start:])), len(text))
    return text[:cut], False, text[cut:]


class ReasoningSplitter:
    """Reasoning stands at the very start. An empty `opening` says that the prompt has begun it.

    If the model may leave out the opening tag, text waits until the closing one or the end shows
    what it is.
    """

    def __init__(self, opening: str, closing: str, *, may_omit_opening: bool = False) -> None:
        self._opening, self._closing = opening, closing
        self._untagged = "undecided" if may_omit_opening else "answer"
        self._state = "start" if opening else "reasoning"
        self._held = ""

    def feed(self, text: str, *, last: bool, cut_short: bool = False) -> tuple[str, str]:
        """Returns the reasoning and the answer that are now certain."""
        searched = max(0, len(self._held) - len(self._closing))
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "start":
            start = text.lstrip()
            if start.startswith(self._opening):
                self._state, text = "reasoning", start.removeprefix(self._opening)
            elif self._opening.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._state = self._untagged
        if self._state == "undecided":
            if cut_short or text.find(self._closing, searched) >= 0:
                self._state = "reasoning"
            elif not last:
                self._held = text
                return "", ""
        if self._state == "reasoning":
            reasoning, closed, text = split_at(text, self._closing)
            if not closed:
                self._held = text
                return reasoning + (text if last else ""), ""
            self._state = "gap"
        if self._state == "gap" and (text := text.lstrip("\n")):
            self._state = "answer"
        return reasoning, text
