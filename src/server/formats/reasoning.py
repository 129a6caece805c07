"""Telling a model's reasoning from its answer, as the text comes."""

REASONING_PARSERS = {"qwen3": ("<think>", "</think>"), "deepseek_r1": ("<think>", "</think>")}


def split_at(text: str, marker: str) -> tuple[str, bool, str]:
    """Like `str.partition`, but with no marker found, the last part is what may yet become one."""
    before, found, after = text.partition(marker)
    if found:
        return before, True, after
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    cut = next((start for start in starts if marker.startswith(text[start:])), len(text))
    return text[:cut], False, text[cut:]


class ReasoningSplitter:
    """Reasoning stands at the very start. An empty `opening` says that the prompt has begun it."""

    def __init__(self, opening: str, closing: str) -> None:
        self._opening, self._closing = opening, closing
        self._state = "start" if opening else "reasoning"
        self._held = ""

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns the reasoning and the answer that are now certain."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "start":
            start = text.lstrip()
            if start.startswith(self._opening):
                self._state, text = "reasoning", start.removeprefix(self._opening)
            elif self._opening.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._state = "answer"
        if self._state == "reasoning":
            reasoning, closed, text = split_at(text, self._closing)
            if not closed:
                self._held = text
                return reasoning + (text if last else ""), ""
            self._state = "gap"
        if self._state == "gap" and (text := text.lstrip("\n")):
            self._state = "answer"
        return reasoning, text
