"""A conversation's prompt, with nothing lost that the chat template does not mention.

A tokenizer shows its template only by rendering, so short trial conversations find what it reads.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from ...domain.chat import plain_text
from ...domain.chat.messages import TOOL_ROLES, Turn, read_messages, with_arguments, with_reasoning
from ...domain.chat.reasoning import THINK_TAGS, Phase, phase_after
from ...domain.chat.tool_calls import TOOL_CALL_PARSERS, CallFormat
from ...domain.checks import brief
from ...domain.errors import RequestError
from ...ports import Message, Tokenizer

_MARK = "hexinfer_trial"
_ID = "trial0000"  # Mistral's template wants nine letters and digits
_ASK: Turn = {"role": "user", "content": "?"}
_CALL: Turn = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _ID, "function": {"name": _MARK, "arguments": {"key": _MARK}}}],
}


class ChatPrompt(NamedTuple):
    text: str
    phase: Phase
    """Where the answer begins."""
    tags: tuple[str, ...]
    """What the answer's text has to keep, even as special tokens, to be taken apart."""


class _CallStyle(NamedTuple):
    text_arguments: bool
    null_content: bool

    def apply(self, turn: Turn) -> list[Turn]:
        turn = with_arguments(turn, as_text=self.text_arguments)
        if not (self.null_content and turn.get("tool_calls")):
            return [turn]
        words = [{"role": turn["role"], "content": turn["content"]}] if turn["content"] else []
        return [*words, turn | {"content": None}]


_STYLES = [_CallStyle(text, null) for null in (False, True) for text in (False, True)]


@attrs.frozen
class ChatRenderer:
    tokenizer: Tokenizer
    template: str | None
    variables: Mapping[str, object]
    form: CallFormat = TOOL_CALL_PARSERS["hermes"]
    """How the model is told to write a call, if the template does not tell it."""

    def prompt(self, messages: Sequence[Message]) -> ChatPrompt:
        turns = [with_reasoning(turn) for turn in read_messages(messages)]
        turns = [turn | {"content": ""} if turn.get("content") is None else turn for turn in turns]
        tags = (*THINK_TAGS, *(self.form.tags if self.variables.get("tools") else ()))
        last, continuing = turns[-1], self.variables.get("continue_final_message")
        if continuing and last.get("reasoning") and not last["content"] and turns[:-1]:
            # A template would close the reasoning, so it goes after a new turn's beginning.
            fresh = {"continue_final_message": False, "add_generation_prompt": True}
            text = self._with(fresh)._text(turns[:-1])
            opening = "" if phase_after(text) is Phase.REASONING else THINK_TAGS[0]
            return ChatPrompt(f"{text}{opening}{last['reasoning']}", Phase.REASONING, tags)
        text = self._text(turns)
        return ChatPrompt(text, phase_after(text, str(last["content"]) if continuing else ""), tags)

    def _text(self, turns: list[Turn]) -> str:
        turns = self._fit_roles(self._fit_calls(self._fit_reasoning(turns)))
        text = self._render(turns)
        notes = []
        if tools := self._unlisted("tools", turns, text):
            notes.append(plain_text.describe_tools(tools, self.form))
        if documents := self._unlisted("documents", turns, text):
            notes.append(plain_text.describe_documents(documents))
        if notes:
            note = "\n\n".join(notes)
            # Twice the note makes a longer prompt only where the template shows it.
            places = (plain_text.with_note(turns, each) for each in (note, note * 2))
            for once, twice in zip(*places, strict=True):
                noted = self._attempt(once)
                if noted is not None and len(noted) != len(self._attempt(twice) or ""):
                    return noted
        return text

    def _unlisted(self, name: str, turns: list[Turn], text: str) -> Sequence[object]:
        """The items of a variable, unless one more of them would lengthen the prompt."""
        items = self.variables.get(name) or ()
        if not isinstance(items, list | tuple):
            raise RequestError(f"{name} must be a list, not {brief(items)}.")
        longer = self._with({name: [*items, items[-1]]})._attempt(turns) if items else None
        return items if longer is not None and len(longer) == len(text) else ()

    def _fit_reasoning(self, turns: list[Turn]) -> list[Turn]:
        """A template that reads reasoning chooses which turns keep theirs."""
        if not any(turn.get("reasoning") for turn in turns):
            return turns
        thought: Turn = {"reasoning": f"{_MARK}_thought", "reasoning_content": f"{_MARK}_thought"}
        said: Turn = {"role": "assistant", "content": "!"}
        for turn in (said, *_STYLES[0].apply(_CALL)):
            if f"{_MARK}_thought" in (self._trial([_ASK, turn | thought]) or ""):
                return turns
        return [plain_text.reasoning_in_content(turn) for turn in turns]

    def _fit_calls(self, turns: list[Turn]) -> list[Turn]:
        if not any(turn.get("tool_calls") or turn["role"] in TOOL_ROLES for turn in turns):
            return turns
        style = self._call_style()

        def fit(turn: Turn) -> list[Turn]:
            if style:
                return style.apply(turn)
            return [plain_text.calls_in_content(with_arguments(turn, as_text=False), self.form)]

        turns = list(itertools.chain.from_iterable(map(fit, turns)))
        role = next((turn["role"] for turn in turns if turn["role"] in TOOL_ROLES), "tool")
        result: Turn = {
            "role": role,
            "tool_call_id": _ID,
            "name": _MARK,
            "content": f"{_MARK}_result",
        }
        text = self._trial([_ASK, *fit(_CALL), result])
        shown = style is not None if text is None else f"{_MARK}_result" in text
        return turns if shown else plain_text.results_as_user(turns)

    def _call_style(self) -> _CallStyle | None:
        """None if the template passes over calls."""
        rendered = False
        for style in _STYLES:
            text = self._trial([_ASK, *style.apply(_CALL)])
            rendered |= text is not None
            # A template that expects text prints an object in Python's notation.
            if text and _MARK in text and repr({"key": _MARK}) not in text:
                return style
        return None if rendered else _STYLES[0]

    def _fit_roles(self, turns: list[Turn]) -> list[Turn]:
        if self._passes_over("developer", turns):
            turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
        return (
            plain_text.as_user(turns, ["system"]) if self._passes_over("system", turns) else turns
        )

    def _passes_over(self, role: str, turns: list[Turn]) -> bool:
        if not any(turn["role"] == role for turn in turns):
            return False
        return _MARK not in (self._trial([{"role": role, "content": _MARK}, _ASK]) or _MARK)

    def _trial(self, turns: list[Turn]) -> str | None:
        closed = {"continue_final_message": False, "add_generation_prompt": False}
        return self._with(closed)._attempt(turns)

    def _attempt(self, turns: list[Turn]) -> str | None:
        try:
            return self._render(turns)
        except Exception:  # a user's own tokenizer may refuse with any error
            return None

    def _render(self, turns: list[Turn]) -> str:
        return self.tokenizer.render_chat(turns, template=self.template, variables=self.variables)

    def _with(self, changes: Mapping[str, object]) -> "ChatRenderer":
        return attrs.evolve(self, variables={**self.variables, **changes})
