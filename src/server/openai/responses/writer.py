"""A reply's events as a response's items and its stream."""

import time
from collections.abc import Callable, Iterator, Mapping

import attrs

from ....domain.chat.messages import json_object
from ....domain.chat.parser import ReplyParser
from ....domain.chat.reply import Event, Part
from ....domain.chat.tools import INPUT
from ...http.errors import ApiError
from ...job import Deltas, Usage
from ...schema import JsonObject
from .conversation import CallKind, packed
from .ids import item_id

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# For each item: what its events are called, and the field in which the last one has the whole.
_STREAMS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


@attrs.define
class ResponseWriter:
    _envelope: JsonObject
    _parser: ReplyParser
    _kinds: Mapping[str, CallKind]
    _packs_reasoning: bool
    _keep: Callable[[JsonObject], None]
    _events_sent: int
    _done: list[JsonObject] = attrs.Factory(list)
    _open: Part | None = None
    _cut: bool = False

    def whole(self, deltas: Deltas, usage: Usage) -> JsonObject:
        for event in self._read(deltas):
            if event.step == "stop":
                self._done.append(self._finished_item(event.part))
        return self._finish(usage)

    def opening(self) -> Iterator[JsonObject]:
        for kind in ("in_progress",) if self._events_sent else ("created", "in_progress"):
            yield self._event(f"response.{kind}", response=self._response("in_progress"))

    def events(self, deltas: Deltas, usage: Usage) -> Iterator[JsonObject]:
        for step, part, text in self._read(deltas):
            if step == "start":
                yield from self._start(part)
            elif step == "stop":
                yield from self._stop(part)
            elif part.kind != "call" or self._type(part) == "function_call":
                yield self._of_text(part, "delta", delta=text)

    def keep_alive(self, usage: Usage) -> Iterator[JsonObject]:
        """An event, because Codex does not count a comment as a sign of life."""
        yield self._event("response.in_progress", response=self._response("in_progress"))

    def closing(self, usage: Usage) -> Iterator[JsonObject]:
        response = self._finish(usage)
        yield self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> Iterator[JsonObject]:
        """Codex reads the first, and OpenAI's SDKs the second."""
        event = error.responses_event
        cause = {"error": {"code": event["code"], "message": event["message"]}}
        yield self._event("response.failed", response=self._response("failed") | cause)
        yield self._event("error") | event

    def _read(self, deltas: Deltas) -> Iterator[Event]:
        for _, delta in deltas:
            self._cut = delta.finish_reason == "length"
            yield from self._parser.read(delta)
            if delta.finish_reason == "stop" and all(i["type"] == "reasoning" for i in self._done):
                empty = Part("content")  # clients expect a message or a call
                yield from (Event("start", empty), Event("stop", empty))

    def _start(self, part: Part) -> Iterator[JsonObject]:
        self._open, item = part, self._item(part, None, "in_progress")
        yield self._event("response.output_item.added", output_index=len(self._done), item=item)
        if part.kind != "call":
            yield self._of_part(part, "response.content_part.added", part=_content(part, ""))

    def _stop(self, part: Part) -> Iterator[JsonObject]:
        item = self._finished_item(part)
        if item["type"] == "custom_tool_call":
            yield self._of_text(part, "delta", delta=item["input"])
        if item["type"] in _STREAMS:
            field = _STREAMS[item["type"]][1]
            named = {"name": item["name"]} if field == "arguments" else {}
            yield self._of_text(part, "done", **named, **{field: item.get(field, part.text)})
        if part.kind != "call":
            yield self._of_part(part, "response.content_part.done", part=_content(part, part.text))
        yield self._event("response.output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)
        self._open = None

    def _of_text(self, part: Part, step: str, /, **fields: object) -> JsonObject:
        fields |= {"logprobs": []} if part.kind == "content" else {}
        return self._of_part(part, f"{_STREAMS[self._type(part)][0]}.{step}", **fields)

    def _of_part(self, owner: Part, kind: str, /, **fields: object) -> JsonObject:
        fields |= {} if owner.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._id(owner), output_index=len(self._done), **fields)

    def _event(self, kind: str, /, **fields: object) -> JsonObject:
        self._events_sent += 1
        return {"type": kind, "sequence_number": self._events_sent - 1, **fields}

    def _type(self, part: Part) -> str:
        if part.kind == "call":
            return self._kinds[part.name].item_type
        return "message" if part.kind == "content" else "reasoning"

    def _id(self, part: Part) -> str:
        return item_id(_ID_PREFIXES[self._type(part)], self._envelope["id"], len(self._done))

    def _finished_item(self, part: Part) -> JsonObject:
        cut = self._cut and part is self._parser.parts[-1]
        broken = part.arguments is None if part.kind == "call" else cut
        return self._item(part, part.text, "incomplete" if broken else "completed")

    def _item(self, part: Part, text: str | None, status: str) -> JsonObject:
        """With no text, as it is first announced."""
        item: JsonObject = {"id": self._id(part), "type": self._type(part), "status": status}
        if part.kind != "call":
            item["content"] = [] if text is None else [_content(part, text)]
            if part.kind == "content":
                return item | {"role": "assistant"}
            packing = {"encrypted_content": packed(text)} if text and self._packs_reasoning else {}
            return item | {"summary": []} | packing
        kind = self._kinds[part.name]
        item["call_id"] = part.id
        if kind.item_type == "tool_search_call":
            return item | {"execution": "client", "arguments": (text and part.arguments) or {}}
        item |= {"name": kind.name} | ({"namespace": kind.namespace} if kind.namespace else {})
        if kind.item_type == "function_call":
            return item | {"arguments": text or ""}
        return item | {"input": _input(text) if status != "in_progress" and text else ""}

    def _response(self, status: str) -> JsonObject:
        output = self._done.copy()
        if self._open:
            output.append(self._item(self._open, self._open.text, "in_progress"))
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._envelope | unknown | {"status": status, "output": output}

    def _finish(self, usage: Usage) -> JsonObject:
        response = self._response("incomplete" if self._cut else "completed")
        response["incomplete_details"] = {"reason": "max_output_tokens"} if self._cut else None
        response["completed_at"] = None if self._cut else int(time.time())
        response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": self._parser.reasoning_tokens},
            "total_tokens": usage.prompt + usage.completion,
        }
        self._keep(response)
        return response


def _content(part: Part, text: str) -> JsonObject:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _input(arguments: str) -> str:
    """As much of it as there is, if the call was cut off."""
    endings = (arguments, f"{arguments}}}", f'{arguments}"}}', f'{arguments[:-1]}"}}')
    return str(next(filter(None, map(json_object, endings)), {}).get(INPUT, ""))
