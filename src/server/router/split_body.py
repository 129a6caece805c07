"""A request's body, as a prefill server and as a decode server get it."""

import json

from ..http.bodies import parse_json
from ..openai.schema import JsonObject

TRANSFER_FIELD = "kv_transfer_params"
# They cannot change the prompt, and would cost the prefill server time or contradict one token.
_FOR_DECODE_ONLY = (
    "best_of",
    "echo",
    "logprobs",
    "max_completion_tokens",
    "max_tokens",
    "min_tokens",
    "n",
    "response_format",
    "stream",
    "stream_options",
    "structured_outputs",
    "top_logprobs",
)


class SplitBody:
    """It keeps only bytes: parsed JSON is many times larger, and slow to write out again."""

    def __init__(self, raw: bytes) -> None:
        values = parse_json(raw)
        values.pop(TRANSFER_FIELD, None)
        self.gains_from_prefill = _gains_from_prefill(values)
        self._decode_only = _members({k: values.pop(k) for k in _FOR_DECODE_ONLY if k in values})
        self._shared = _members(values)

    def for_prefill(self) -> bytes:
        own = {"max_tokens": 1, TRANSFER_FIELD: {"do_remote_decode": True}}
        return _object(self._shared, _members(own))

    def for_decode(self, params: JsonObject | None) -> bytes:
        own = {TRANSFER_FIELD: params} if params else {}
        return _object(self._shared, self._decode_only, _members(own))


def _members(values: JsonObject) -> bytes:
    """No longer than they need be, since the servers limit a body's size too."""
    text = json.dumps(values, ensure_ascii=False, separators=(",", ":"))
    return text[1:-1].encode(errors="backslashreplace")  # a lone surrogate, as JSON escapes it


def _object(*members: bytes) -> bytes:
    return b"{%b}" % b",".join(filter(None, members))


def _gains_from_prefill(values: JsonObject) -> bool:
    """Not if decode has to score the prompt, or cuts it by a `max_tokens` that prefill lacks."""

    def asked(name: str) -> bool:
        return values.get(name) is not None and values[name] is not False

    echoes = values.get("echo") is True and "messages" not in values
    scores = asked("prompt_logprobs") or (echoes and asked("logprobs"))
    return not scores and values.get("truncate_prompt_tokens") != -1
