"""A chat template: the format that it gives away, and a conversation's prompt under it."""

import functools
import logging
import secrets
import string
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from ...domain.chat import formats, places
from ...domain.chat.conversation import Conversation, ToolChoice
from ...domain.chat.formats import CallFormat, ChatFormat, ReasoningFormat
from ...domain.chat.markers import patterns, spelled
from ...domain.chat.messages import REASONING_KEYS, Turn
from ...domain.chat.parser import ReplyParser
from ...domain.chat.reply import Reply
from ...domain.chat.tools import Tool
from ...domain.checks import one_of
from ...domain.errors import RequestError
from ...ports import Tokenizer
from .chat_renderer import ASK, MARK, ChatRenderer

_log = logging.getLogger("hexinfer")
_FUNCTION = {
    "name": MARK,
    "description": "?",
    "parameters": {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "?"}},
        "required": ["key"],
    },
}


class ChatPrompt(NamedTuple):
    text: str
    reply: Reply


def call_id() -> str:
    """Mistral's template takes back only ids of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@attrs.frozen(slots=False)
class ChatTemplate:
    _tokenizer: Tokenizer
    _source: str | None = None
    """None is the model's own."""
    _tool_call_parser: str | None = None
    _reasoning_parser: str | None = None

    @functools.cached_property
    def format(self) -> ChatFormat:
        calls = self._call_format()
        if (name := self._reasoning_parser) is not None:
            name = one_of("reasoning_parser", name, formats.REASONING_PARSERS)
            return ChatFormat(calls, formats.REASONING_PARSERS[name])
        candidates = (calls.reasoning, *filter(None, formats.REASONING_PARSERS.values()))
        return ChatFormat(calls, next(filter(self._reasons_in, candidates), None))

    def prompt(self, conversation: Conversation) -> ChatPrompt:
        renderer = ChatRenderer(self._tokenizer, self._source, conversation.variables, self.format)
        text, phase = renderer.prompt(conversation.messages)
        return ChatPrompt(text, Reply(self.format, phase, conversation.choice))

    def message_at(self, conversation: Conversation, offset: int) -> int | None:
        """Which message a place in the prompt's text came from."""
        marked = attrs.evolve(conversation, messages=places.marked(conversation.messages))
        try:
            return places.message_at(self.prompt(marked).text, offset)
        except RequestError:
            return None

    def _renderer(self, variables: Mapping[str, object]) -> ChatRenderer:
        return ChatRenderer(self._tokenizer, self._source, variables)

    def _call_format(self) -> CallFormat:
        candidates, name = formats.CALL_FORMATS, self._tool_call_parser
        if name is not None:
            name = one_of("tool_call_parser", name, formats.TOOL_CALL_PARSERS)
            candidates = tuple(form for form in candidates if name in form.names)
        renderer = self._renderer({"tools": [{"type": "function", "function": _FUNCTION}]})
        listing, written = renderer.trial([ASK]) or "", renderer.trial_call()
        for form in candidates:
            if _reads_back(form, written) if written else form.hint and form.hint in listing:
                return form
        if name is not None:
            return candidates[0]
        if written:
            _log.warning(
                "The chat template writes tool calls in an unknown format, so a call that is not "
                "forced may come back as text. If a known one fits, name it in --tool-call-parser."
            )
        return formats.GENERAL

    def _reasons_in(self, form: ReasoningFormat) -> bool:
        """Whether the template writes its tags or strips them, or the vocabulary has them."""
        opening, closing = form.opening.strip(), form.closing
        said: Turn = {"role": "assistant", "content": "!"}
        thought = said | dict.fromkeys(REASONING_KEYS, "?")
        for enabled in (True, False):
            renderer = self._renderer({"enable_thinking": enabled, "add_generation_prompt": True})
            if opening in f"{renderer.attempt([ASK])}{renderer.trial([ASK, thought])}":
                return True
        if form.channels:
            return False
        tagged = said | {"content": f"{opening}{MARK}{closing}{MARK}"}
        text = self._renderer({}).trial([ASK, tagged, ASK, said, ASK]) or ""
        last = self._tokenizer.encode(closing, add_special_tokens=False)[-1:]
        return text.count(MARK) == 1 or self._tokenizer.decode(last) == closing


def _reads_back(form: CallFormat, text: str) -> bool:
    """Whether the format's parser finds the trial call in what the template made of it."""
    opening = "" if form.bare else form.opening + form.before
    heads = form.heads[:1] if form.bare else form.heads
    starts = (patterns(spelled(opening + head, MARK)).whole.search(text) for head in heads)
    if (start := next(filter(None, starts), None)) is None:
        return False
    choice = ToolChoice.of([Tool.of(_FUNCTION)])
    parser = ReplyParser(Reply(ChatFormat(form, None), choice=choice), str)
    parser.feed(text[start.start() :], last=True)
    return parser.parts[0].arguments == {"key": MARK}
