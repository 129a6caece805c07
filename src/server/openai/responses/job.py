"""`POST /v1/responses`."""

import functools
import json
import time

import pydantic

from ....domain import StructuredOutputsParams
from ...http.errors import ApiError
from ...http.json_pieces import encode
from ...job import Job
from ...prompts import PromptReader
from ...schema import JsonObject
from .conversation import ItemReader
from .ids import new_response_id, response_of
from .schema import Item, ItemReference, MessageItem, ResponsesBody
from .store import ResponseStore, Stored, not_stored
from .writer import ResponseWriter

_ITEMS = pydantic.TypeAdapter(list[Item])
_ECHOED = {
    *("instructions", "previous_response_id", "store", "tools", "tool_choice", "metadata"),
    *("parallel_tool_calls", "max_output_tokens", "text", "reasoning"),
}


def responses_job(store: ResponseStore, body: ResponsesBody, reader: PromptReader) -> Job:
    owner, opened = reader.client.owner, body.opened_stream
    earlier, new = _earlier_items(store, body, reader), _new_items(store, body, reader)
    items = ItemReader(body, reader.takes_images)
    for place, item in enumerate(earlier):
        items.read(item, f"previous_response_id[{place}]")
    for place, item in enumerate(new):
        items.read(item, f"input[{place}]")
    params = reader.params(
        body, max_tokens=body.max_output_tokens, structured_outputs=_structure(body)
    )
    request = reader.prepare_chat(items.conversation(), params, body)
    envelope = {
        "id": opened.id if opened else new_response_id(),
        "object": "response",
        "created_at": int(time.time()),
        "model": reader.model_name(body),
        "temperature": params.temperature,
        "top_p": params.top_p,
        **{name: getattr(body, name) for name in sorted(_ECHOED)},
        "text": {"format": {"type": "text"}},
        "reasoning": None,
        **_dumped(body, _ECHOED),
    }
    history = encode([_dumped(item) for item in (*earlier, *new)]).encode() if body.store else b""

    def keep(response: JsonObject) -> None:
        if history:
            store.put(owner, response["id"], Stored(encode(response).encode(), history))

    packs = "reasoning.encrypted_content" in body.include
    sent = opened.events if opened else 0
    writer = ResponseWriter(envelope, request.parser(), items.kinds, packs, keep, sent)
    return Job(body=body, requests=[request], writer=writer)


def _dumped(value: pydantic.BaseModel, only: set[str] | None = None) -> JsonObject:
    return value.model_dump(include=only, by_alias=True, exclude_unset=True)


def _earlier_items(store: ResponseStore, body: ResponsesBody, reader: PromptReader) -> list[Item]:
    if body.previous_response_id is None:
        return []
    stored = store.get(reader.client.owner, body.previous_response_id, "previous_response_id")
    _check_size(len(stored.items), reader, "previous_response_id")
    return _ITEMS.validate_python(json.loads(stored.items) + json.loads(stored.response)["output"])


def _new_items(store: ResponseStore, body: ResponsesBody, reader: PromptReader) -> list[Item]:
    if isinstance(body.input, str):
        return [MessageItem(role="user", content=body.input)]

    @functools.cache
    def outputs(response: str) -> dict[str, JsonObject]:
        stored = store.get(reader.client.owner, response, "input")
        return {item["id"]: item for item in json.loads(stored.response)["output"]}

    items, size = list(body.input), 0
    for place, item in enumerate(items):
        if isinstance(item, ItemReference):
            if (found := outputs(response_of(item.id)).get(item.id)) is None:
                raise not_stored(item.id, "input")
            _check_size(size := size + len(encode(found)), reader, "input")
            (items[place],) = _ITEMS.validate_python([found])
    return items


def _check_size(size: int, reader: PromptReader, field: str) -> None:
    if size > (limit := reader.settings.max_body_bytes):
        reason = f"{field}: the stored items come to over {limit} bytes."
        raise ApiError(413, f"{reason} Begin a new conversation, or raise --max-body-bytes.", field)


def _structure(body: ResponsesBody) -> StructuredOutputsParams | None:
    form = body.text.format
    if form.type == "json_schema" and form.content is None:
        raise ApiError(400, "text.format.schema: Field required.", "text")
    if form.type == "text":
        return None
    return StructuredOutputsParams(json=form.content, json_object=form.content is None)
