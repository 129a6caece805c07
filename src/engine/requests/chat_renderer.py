"""A conversation's prompt, with nothing lost that the chat template does not mention.

A tokenizer shows its template only by rendering, so short trial conversations find what it reads.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from ...domain.chat import plain_text
from ...domain.chat import turns as rewrite
from ...domain.chat.formats import GENERAL, THINK, ChatFormat
from ...domain.chat.messages import (
    REASONING_KEYS,
    TOOL_ROLES,
    Turn,
    read_messages,
    with_arguments,
    with_reasoning,
)
from ...domain.chat.reply import Phase, phase_after
from ...domain.checks import brief
from ...domain.errors import RequestError
from ...ports import Message, Tokenizer

MARK = "hexinfer_trial"
ASK: Turn = {"role": "user", "content": "?"}
_ID = "trial0000"  # Mistral's template wants nine letters and digits
_SAID: Turn = {"role": "assistant", "content": f"{MARK}_said"}
_RESULT: Turn = {"role": "tool", "tool_call_id": _ID, "name": MARK, "content": f"{MARK}_result"}
_THOUGHT: Turn = dict.fromkeys(REASONING_KEYS, f"{MARK}_thought")


def _calling(*names: str) -> Turn:
    calls = [{"id": _ID, "function": {"name": n, "arguments": {"key": MARK}}} for n in names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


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
    format: ChatFormat = ChatFormat(GENERAL, None)  # noqa: RUF009 (it is frozen)

    def prompt(self, messages: Sequence[Message]) -> tuple[str, Phase]:
        turns = [with_reasoning(turn) for turn in read_messages(messages)]
        turns = [turn | {"content": ""} if turn.get("content") is None else turn for turn in turns]
        form, renderer = self.format.reasoning, self._with_tools_that_render()
        last, continuing = turns[-1], self.variables.get("continue_final_message")
        if continuing and last.get("reasoning") and not last["content"] and turns[:-1]:
            # A template would close the reasoning, so it goes after a new turn's beginning.
            fresh = {"continue_final_message": False, "add_generation_prompt": True}
            text, form = renderer._with(fresh)._text(turns[:-1]), form or THINK
            opening = "" if phase_after(form, text) is Phase.REASONING else form.opening
            return f"{text}{opening}{last['reasoning']}", Phase.REASONING
        text = renderer._text(turns)
        return text, phase_after(form, text, str(last["content"]) if continuing else "")

    def trial(self, turns: list[Turn]) -> str | None:
        closed = {"continue_final_message": False, "add_generation_prompt": False}
        return self._with(closed).attempt(turns)

    def trial_call(self) -> str | None:
        """A conversation that calls `MARK`, unless the template passes over calls."""
        style = self._call_style()
        return style and self.trial([ASK, *style.apply(_calling(MARK))])

    def attempt(self, turns: list[Turn]) -> str | None:
        try:
            return self._render(turns)
        except Exception:  # a user's own tokenizer may refuse with any error
            return None

    def _text(self, turns: list[Turn]) -> str:
        turns = self._fit_roles(self._fit_calls(self._fit_reasoning(turns)))
        if (text := self.attempt(turns)) is None:
            text = self._render(turns := rewrite.alternating(rewrite.with_short_ids(turns)))
        notes = []
        if tools := self._unlisted("tools", turns, text):
            notes.append(plain_text.describe_tools(tools, self.format.calls))
        if documents := self._unlisted("documents", turns, text):
            notes.append(plain_text.describe_documents(documents))
        if notes:
            note = "\n\n".join(notes)
            # Twice the note makes a longer prompt only where the template shows it.
            places = (plain_text.with_note(turns, each) for each in (note, note * 2))
            for once, twice in zip(*places, strict=True):
                noted = self.attempt(once)
                if noted is not None and len(noted) != len(self.attempt(twice) or ""):
                    return noted
        return text

    def _with_tools_that_render(self) -> "ChatRenderer":
        """Some templates fail on a tool with no description or no parameters."""
        tools = self.variables.get("tools")
        if not isinstance(tools, list) or not tools or self.trial([ASK]) is not None:
            return self
        return self._with({"tools": list(map(rewrite.with_all_fields, tools))})

    def _unlisted(self, name: str, turns: list[Turn], text: str) -> Sequence[object]:
        """The items of a variable, unless one more of them would lengthen the prompt."""
        items = self.variables.get(name) or ()
        if not isinstance(items, list | tuple):
            raise RequestError(f"{name} must be a list, not {brief(items)}.")
        longer = self._with({name: [*items, items[-1]]}).attempt(turns) if items else None
        return items if longer is not None and len(longer) == len(text) else ()

    def _fit_reasoning(self, turns: list[Turn]) -> list[Turn]:
        """A template that reads reasoning chooses which turns keep theirs."""
        if not any(turn.get("reasoning") for turn in turns):
            return turns
        (call,) = _STYLES[0].apply(_calling(MARK))
        if not any(self._shows("thought", [ASK, turn | _THOUGHT]) for turn in (_SAID, call)):
            form = self.format.reasoning or THINK
            return [plain_text.reasoning_in_content(turn, form) for turn in turns]
        if self.trial([ASK, call | _THOUGHT | _SAID]) is None:
            return list(map(rewrite.content_in_reasoning, turns))
        return turns

    def _fit_calls(self, turns: list[Turn]) -> list[Turn]:
        if not any(turn.get("tool_calls") or turn["role"] in TOOL_ROLES for turn in turns):
            return turns
        style, form = self._call_style(), self.format.calls

        def fit(turn: Turn) -> list[Turn]:
            return style.apply(turn) if style else [plain_text.calls_in_content(turn, form)]

        if not self._shows("second", [ASK, *fit(_calling(MARK, f"{MARK}_second"))]):
            turns = rewrite.one_call_each(turns)
        turns = list(itertools.chain.from_iterable(map(fit, turns)))
        role = next((turn["role"] for turn in turns if turn["role"] in TOOL_ROLES), "tool")
        text = self.trial([ASK, *fit(_calling(MARK)), _RESULT | {"role": role}])
        shown = style is not None if text is None else f"{MARK}_result" in text
        return turns if shown else plain_text.results_as_user(turns)

    def _call_style(self) -> _CallStyle | None:
        """None if the template passes over calls."""
        rendered, without = False, (self.trial([ASK]) or "").count(MARK)
        for style in _STYLES:
            text = self.trial([ASK, *style.apply(_calling(MARK))])
            rendered |= text is not None
            # A template that expects text prints an object in Python's notation.
            if text and text.count(MARK) > without and repr({"key": MARK}) not in text:
                return style
        return None if rendered else _STYLES[0]

    def _fit_roles(self, turns: list[Turn]) -> list[Turn]:
        def roles() -> list[object]:
            return [turn["role"] for turn in turns]

        def instruction(role: str) -> Turn:
            return {"role": role, "content": f"{MARK}_rule"}

        if "developer" in roles():
            later = [ASK, _SAID, instruction("developer"), ASK]
            if not self._shows("rule", later, after="said"):
                turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
        # One that moves a later instruction to the top changes the whole prompt's prefix.
        later = [ASK, _SAID, instruction("system"), ASK]
        if "system" in roles()[1:] and not self._shows("rule", later, after="said"):
            turns = rewrite.one_system_turn(turns)
        if "system" in roles() and not self._shows("rule", [instruction("system"), ASK]):
            turns = plain_text.as_user(turns, ["system"])
        return turns

    def _shows(self, word: str, turns: list[Turn], after: str = "") -> bool:
        text = self.trial(turns) or ""
        return f"{MARK}_{word}" in (text.partition(f"{MARK}_{after}")[2] if after else text)

    def _render(self, turns: list[Turn]) -> str:
        return self.tokenizer.render_chat(turns, template=self.template, variables=self.variables)

    def _with(self, changes: Mapping[str, object]) -> "ChatRenderer":
        return attrs.evolve(self, variables={**self.variables, **changes})
