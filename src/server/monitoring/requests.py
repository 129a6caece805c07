"""Each HTTP request's id, its line in the log, and its count in the metrics."""

import logging
import re
import time
import uuid
from urllib.parse import quote

import prometheus_client as prometheus
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..http.auth import OPEN_PATHS
from ..settings import MARKDOWN_PATH
from .metrics import SECONDS

ID_HEADER = b"x-request-id"
request_log = logging.getLogger("hexinfer.activity.requests")
SERVER_NOTE = "server"
_NOTES = "hexinfer.notes"
_SAFE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
_LONGEST_PATH = 200


def notes_of(scope: Scope) -> dict[str, object]:
    """What the request's line ends with. It has the request's `id`."""
    notes: dict[str, object] = scope.setdefault(_NOTES, {})
    return notes


def is_not_relayed(record: logging.LogRecord) -> bool:
    """A filter for `request_log`. It drops the requests that a server behind the router has had."""
    return SERVER_NOTE not in getattr(record, "notes", ())


class ObserveRequests:
    def __init__(self, app: ASGIApp, registry: prometheus.CollectorRegistry) -> None:
        self._app = app
        labels = ("handler", "method")
        self._count = prometheus.Counter(
            "http_requests", "HTTP requests.", (*labels, "status"), registry=registry
        )
        self._seconds = prometheus.Histogram(
            "http_request_duration_seconds",
            "From arrival to the last byte.",
            labels,
            registry=registry,
            buckets=SECONDS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = dict(scope["headers"]).get(ID_HEADER, b"")
        identifier = given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex.encode()
        notes_of(scope)["id"] = identifier.decode()
        began, status = time.monotonic(), 503  # as a request that is cancelled gets

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                # Anthropic's clients read the second.
                ids = [(ID_HEADER, identifier), (b"request-id", identifier)]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            await send(message)

        try:
            return await self._app(scope, receive, sending)
        finally:
            self._note(scope, status, time.monotonic() - began)

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        if scope["path"] in (*OPEN_PATHS, MARKDOWN_PATH):
            return
        # Labels come from closed sets, so that no client can add a series.
        handler = getattr(scope.get("route"), "path", "none")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._count.labels(handler, method, f"{status // 100}xx").inc()
        self._seconds.labels(handler, method).observe(seconds)
        notes = notes_of(scope)
        ending = " ".join(f"{name}={value}" for name, value in notes.items())
        path = quote(scope["path"][:_LONGEST_PATH])
        request_log.info(
            "%s %s %d %.3fs %s", method, path, status, seconds, ending, extra={"notes": notes}
        )
