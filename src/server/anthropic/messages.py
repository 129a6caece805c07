"""`/v1/messages` and `/v1/messages/count_tokens`."""

import hashlib
import uuid
from collections.abc import Iterable, Iterator

import attrs

from ...domain import OutputDelta, StructuredOutputsParams
from ...domain.chat.parser import ReplyParser
from ...domain.chat.reply import Event, Part
from ..http.bodies import checked_body
from ..http.errors import ApiError
from ..http.events import PING
from ..job import Deltas, Job, Usage
from ..prompts import PromptReader
from ..schema import JsonObject
from .conversation import read_conversation
from .schema import CountTokensBody, MessagesBody

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(values: JsonObject, reader: PromptReader) -> JsonObject:
    body = checked_body(CountTokensBody, values, reader.settings)
    text = reader.chat_text(read_conversation(body, reader))
    return {"input_tokens": len(reader.encode(text, add_special_tokens=False))}


def messages_job(body: MessagesBody, reader: PromptReader) -> Job:
    conversation = read_conversation(body, reader)
    form = body.output_config.format or body.output_format
    params = reader.params(
        body,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences or None,
        thinking_token_budget=body.thinking and body.thinking.budget_tokens,
        structured_outputs=form and StructuredOutputsParams(json=form.content),
    )
    request = reader.prepare_chat(conversation, params, body)
    writer = _Writer(
        request.parser(),
        reader.model_name(body),
        body.max_tokens,
        thinks=bool(conversation.variables["enable_thinking"]),
    )
    return Job(body=body, requests=[request], writer=writer)


@attrs.define
class _Writer:
    _parser: ReplyParser
    _model: str
    _max_tokens: int
    _thinks: bool
    """Whether thinking was asked for. Some models think anyway, and that is left out."""
    _id: str = attrs.Factory(lambda: f"msg_{uuid.uuid4().hex}")
    _started: bool = False
    _index: int = -1
    _last: OutputDelta | None = None

    def whole(self, deltas: Deltas, usage: Usage) -> JsonObject:
        for _, self._last in deltas:
            self._parser.read(self._last)
        content = [_block(part, part.text) for part in filter(self._shows, self._parser.parts)]
        return self._message(usage) | {"content": content} | self._ending(usage)

    def opening(self) -> Iterable[JsonObject]:
        """`message_start` waits for the first token, when it is known how much was cached."""
        return ()

    def events(self, deltas: Deltas, usage: Usage) -> Iterator[JsonObject]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._message(usage._replace(completion=0))}
        for _, self._last in deltas:
            for event in self._parser.read(self._last):
                yield from self._spell(event) if self._shows(event.part) else ()

    def keep_alive(self, usage: Usage) -> Iterator[JsonObject]:
        yield PING

    def closing(self, usage: Usage) -> Iterator[JsonObject]:
        yield {"type": "message_delta", "delta": self._ending(usage), "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterator[JsonObject]:
        yield error.anthropic_body

    def _shows(self, part: Part) -> bool:
        return self._thinks or part.kind != "reasoning"

    def _spell(self, event: Event) -> Iterator[JsonObject]:
        step, part, text = event
        self._index += step == "start"
        at = {"index": self._index}
        if step == "start":
            yield {"type": "content_block_start", **at, "content_block": _block(part, "")}
        elif step == "delta":
            kind, field = _DELTAS[part.kind]
            yield {"type": "content_block_delta", **at, "delta": {"type": kind, field: text}}
        else:
            if part.kind == "reasoning":
                signed = {"type": "signature_delta", "signature": _signature(part.text)}
                yield {"type": "content_block_delta", **at, "delta": signed}
            yield {"type": "content_block_stop", **at}

    def _message(self, usage: Usage) -> JsonObject:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _ending(self, usage: Usage) -> JsonObject:
        assert self._last
        reason, sequence = "end_turn", None
        if self._last.finish_reason == "length":
            spent = usage.completion >= self._max_tokens
            reason = "max_tokens" if spent else "model_context_window_exceeded"
        elif self._parser.made_calls:
            reason = "tool_use"
        elif isinstance(self._last.stop_reason, str):
            reason, sequence = "stop_sequence", self._last.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}


def _block(part: Part, text: str) -> JsonObject:
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _signature(text)}
    if part.kind == "content":
        return {"type": "text", "text": text}
    arguments = (text and part.arguments) or {}
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}


def _signature(thinking: str) -> str:
    """It is never checked, but some clients drop a thinking block that has none."""
    return hashlib.sha256(thinking.encode()).hexdigest()


def _usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
    }
