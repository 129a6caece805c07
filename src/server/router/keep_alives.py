"""What the router says in a stream while its prompt is prefilled."""

import time

from ..http import events
from ..http.errors import ANTHROPIC_PATH, RESPONSES_PATH
from ..openai.responses.ids import new_response_id
from ..schema import JsonObject


class KeepAlives:
    """Codex counts only events as signs of life, and OpenAI's SDKs want a response's to begin with
    `response.created` and keep one id. So the router opens the response, and decode goes on."""

    def __init__(self, path: str, model: str) -> None:
        self._path, self._sent = path, 0
        self._response = {
            "id": new_response_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
        }

    def next(self) -> str:
        if self._path != RESPONSES_PATH:
            return events.framed(events.PING) if self._path == ANTHROPIC_PATH else events.COMMENT
        kind = "response.in_progress" if self._sent else "response.created"
        event = {"type": kind, "sequence_number": self._sent, "response": self._response}
        self._sent += 1
        return events.framed(event)

    def for_decode(self) -> JsonObject:
        opened = {"id": self._response["id"], "events": self._sent}
        return {"opened_stream": opened} if self._sent else {}
