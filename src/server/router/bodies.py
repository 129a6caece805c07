"""A request's body, as a replica gets it, or a prefill and a decode server."""

import json

from ..http.bodies import parse_json
from ..http.errors import RESPONSES_PATH
from ..schema import JsonObject
from .prefixes import block_hashes

TRANSFER_FIELD = "kv_transfer_params"
# They cannot change the prompt, and would cost the prefill server time or contradict one token.
_FOR_DECODE_ONLY = (
    "best_of",
    "echo",
    "logprobs",
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
    "min_tokens",
    "n",
    "response_format",
    "store",
    "stream",
    "stream_options",
    "structured_outputs",
    "top_logprobs",
)


class WholeBody:
    def __init__(self, raw: bytes, path: str, owner: str) -> None:
        values = parse_json(raw)
        self.raw = raw
        self.needs_store = path == RESPONSES_PATH and _needs_store(values)
        self.prompt = block_hashes(values, owner)


class SplitBody:
    """It keeps only bytes: parsed JSON is many times larger, and slow to write out again."""

    def __init__(self, raw: bytes, path: str) -> None:
        values = parse_json(raw)
        values.pop(TRANSFER_FIELD, None)
        self.model = name if isinstance(name := values.get("model"), str) else ""
        self.streams = values.get("stream") is True
        is_response = path == RESPONSES_PATH
        self.needs_store = is_response and _needs_store(values)
        self.gains_from_prefill = _gains_from_prefill(values) and not self.needs_store
        self._one_token = (
            {"max_output_tokens": 1, "store": False} if is_response else {"max_tokens": 1}
        )
        self._decode_only = _members({k: values.pop(k) for k in _FOR_DECODE_ONLY if k in values})
        self._shared = _members(values)

    def for_prefill(self) -> bytes:
        own = {**self._one_token, TRANSFER_FIELD: {"do_remote_decode": True}}
        return _object(self._shared, _members(own))

    def for_decode(self, params: JsonObject | None, fields: JsonObject) -> bytes:
        own = {TRANSFER_FIELD: params} if params else {}
        return _object(self._shared, self._decode_only, _members(own | fields))


def _members(values: JsonObject) -> bytes:
    """No longer than they need be, since the servers limit a body's size too."""
    text = json.dumps(values, ensure_ascii=False, separators=(",", ":"))
    return text[1:-1].encode(errors="backslashreplace")  # a lone surrogate, as JSON escapes it


def _object(*members: bytes) -> bytes:
    return b"{%b}" % b",".join(filter(None, members))


def _needs_store(values: JsonObject) -> bool:
    """Only the server that made the earlier response has it, and has its prompt cached."""
    items = given if isinstance(given := values.get("input"), list) else ()
    refers = any(isinstance(each, dict) and each.get("type") == "item_reference" for each in items)
    return refers or values.get("previous_response_id") is not None


def _gains_from_prefill(values: JsonObject) -> bool:
    """Not if decode has to score the prompt, or cuts it by a `max_tokens` that prefill lacks."""

    def asked(name: str) -> bool:
        return values.get(name) is not None and values[name] is not False

    echoes = values.get("echo") is True and "messages" not in values
    scores = asked("prompt_logprobs") or (echoes and asked("logprobs"))
    return not scores and values.get("truncate_prompt_tokens") != -1
