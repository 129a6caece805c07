"""From a response's input items and tools to a conversation."""

import base64
import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ....domain import StructuredOutputsParams
from ....domain.chat.conversation import Conversation
from ....domain.chat.images import image_part
from ....domain.chat.tools import INPUT
from ....domain.checks import brief
from ...http.errors import ApiError
from ...prompts import effort_variables
from ...schema import JsonObject
from ...transcript import Piece, Transcript, function, joined, left_out, unread
from . import schema as api

_SEARCH = "tool_search"
_PACKED = "hexinfer1:"
_ITEM_TYPES = {"function": "function_call", "custom": "custom_tool_call"}


class CallKind(NamedTuple):
    """How a call of a tool is returned."""

    item_type: str
    name: str
    namespace: str | None = None


def packed(reasoning: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. It hides nothing."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


class ItemReader:
    def __init__(self, body: api.ResponsesBody, takes_images: bool) -> None:
        self._takes_images = takes_images
        self.kinds: dict[str, CallKind] = {}
        """By the name that the model knows."""
        self._body, self._transcript = body, Transcript()
        # Unless the client searches for them, deferred tools would never be seen.
        searches = any(
            isinstance(t, api.ToolSearch) and t.execution == "client" for t in body.tools
        )
        self._offer(body.tools, listed=True, with_deferred=not searches)
        if body.instructions:
            self._transcript.source = "instructions"
            self._transcript.say("system", body.instructions)

    def read(self, item: api.Item, source: str) -> None:
        transcript = self._transcript
        transcript.source = source
        match item:
            case api.MessageItem():
                role = "system" if item.role == "developer" else item.role
                transcript.say(role, *self._pieces(item.content, role))
            case api.ReasoningItem():
                transcript.think(_reasoning(item))
            case api.FunctionCallItem():
                transcript.call(item.call_id, _flat(item.name, item.namespace), item.arguments)
            case api.CustomCallItem():
                transcript.call(item.call_id, _flat(item.name, item.namespace), {INPUT: item.input})
            case api.OutputItem():
                transcript.result(item.call_id, *self._pieces(item.output, "tool"))
            case api.SearchCallItem():
                transcript.call(item.call_id, _SEARCH, item.arguments)
            case api.ToolsItem(type="tool_search_output"):
                transcript.result(item.call_id, self._offer(item.tools, listed=False))
            case api.ToolsItem():
                # At the start they cost no cached prefix, and the template can list them.
                early = all(turn["role"] == "system" for turn in transcript.turns)
                described = self._offer(item.tools, listed=early)
                if not early:
                    transcript.say("system", f"These tools are now available:\n{described}")

    def conversation(self) -> Conversation:
        body, only = self._body, None
        if not self._transcript.turns:
            raise ApiError(400, "input: it has no message. Send at least one.", "input")
        choice, parallel = body.tool_choice, body.parallel_tool_calls
        if isinstance(choice, str):
            mode: str = choice
        elif choice.type == "allowed_tools":
            mode, only = choice.mode, self._names(choice.tools)
        elif only := self._names([choice]):
            mode, parallel = "required", False
        else:
            reason = f"tool_choice forces {brief(choice.type)}, which is not a tool of your own."
            raise ApiError(400, f"{reason} Name a function or a custom tool.", "tool_choice")
        variables = effort_variables(body.reasoning.effort) | body.chat_template_kwargs
        return self._transcript.conversation(variables, mode, only, parallel=parallel)

    def _names(self, chosen: Iterable[api.ChosenTool]) -> list[str]:
        names = []
        for tool in chosen:
            if tool.name and tool.type in _ITEM_TYPES:
                names.append(_flat(tool.name, tool.namespace))
            elif tool.name and tool.type == "namespace":
                names += [name for name, kind in self.kinds.items() if kind.namespace == tool.name]
            elif tool.type == _SEARCH and _SEARCH in self.kinds:
                names.append(_SEARCH)
        return names

    def _offer(
        self, tools: Sequence[api.ResponseTool], *, listed: bool, with_deferred: bool = True
    ) -> str:
        """Returns their descriptions. Hosted tools are passed over."""
        texts = []
        for tool in tools:
            if isinstance(tool, api.ToolSearch) and tool.execution == "client":
                self.kinds[_SEARCH] = CallKind("tool_search_call", _SEARCH)
                described = function(_SEARCH, tool.description, tool.parameters)
                texts.append(self._transcript.offer(described, listed=listed))
            namespace = tool if isinstance(tool, api.Namespace) else None
            preface = (namespace and namespace.description) or ""
            for member in namespace.tools if namespace else [tool]:
                if not isinstance(member, api.ResponseFunction | api.CustomTool):
                    continue
                if with_deferred or not member.defer_loading:
                    texts.append(self._offer_own(member, namespace, preface, listed=listed))
                    preface = ""
        return "\n".join(texts)

    def _offer_own(
        self,
        tool: api.ResponseFunction | api.CustomTool,
        namespace: api.Namespace | None,
        preface: str,
        *,
        listed: bool,
    ) -> str:
        kind = CallKind(_ITEM_TYPES[tool.type], tool.name, namespace.name if namespace else None)
        name, about = _flat(tool.name, kind.namespace), joined(preface, tool.description or "")
        self.kinds[name] = kind
        if isinstance(tool, api.ResponseFunction):
            described = function(name, about, tool.parameters)
            return self._transcript.offer(described, listed=listed, strict=tool.strict)
        # No model's format has free-form calls, so it sees a function of one string.
        rule, grammar = "Free text.", None
        if isinstance(form := tool.format, api.GrammarFormat):
            field = "grammar" if form.syntax == "lark" else "regex"
            rule = f"Text that matches this {field}:\n{form.definition}"
            grammar = StructuredOutputsParams.from_keywords({field: form.definition})
        properties = {INPUT: {"type": "string", "description": rule}}
        schema: JsonObject = {"type": "object", "properties": properties, "required": [INPUT]}
        return self._transcript.offer(function(name, about, schema), listed=listed, grammar=grammar)

    def _pieces(self, content: str | list[api.ContentPart], role: str) -> list[Piece]:
        if isinstance(content, str):
            return [content]
        pieces: list[Piece] = []
        for place, part in enumerate(content):
            shown = part.type == "input_image" and self._takes_images and role != "assistant"
            if (text := part.refusal if part.text is None else part.text) is not None:
                pieces.append(text)
            elif shown and part.image_url:
                pieces.append(image_part(part.image_url))
            elif role == "tool":
                pieces.append(left_out(part.type, self._takes_images))
            else:
                where = f"{self._transcript.source}.content[{place}]"
                reason = f"it has no text, and {unread(part.type, self._takes_images)}"
                reason = "it needs an image_url, as no files are stored" if shown else reason
                raise ApiError(400, f"{where}: {reason}.", "input")
        return pieces


def _flat(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def _reasoning(item: api.ReasoningItem) -> str:
    if not item.content and item.encrypted_content.startswith(_PACKED):
        with contextlib.suppress(ValueError):
            return base64.b64decode(item.encrypted_content.removeprefix(_PACKED)).decode()
    return joined(*(part.text or "" for part in item.content or item.summary))
