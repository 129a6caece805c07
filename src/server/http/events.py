"""Server-sent events, as each API frames them."""

from collections.abc import Iterable, Iterator, Mapping

from starlette.types import Message

from .json_pieces import encode, pieces

COMMENT = ": keep-alive\n\n"
PING = {"type": "ping"}


def stream_start() -> Message:
    headers = [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ]
    return {"type": "http.response.start", "status": 200, "headers": headers}


def framed(event: Mapping[str, object]) -> str:
    return f"{_opening(event)}{encode(event)}\n\n"


def in_pieces(events: Iterable[Mapping[str, object]]) -> Iterator[str]:
    for event in events:
        yield _opening(event)
        yield from pieces(event)
        yield "\n\n"


def last_words(path: str) -> str:
    return "data: [DONE]\n\n" if path.endswith("/completions") else ""


def _opening(event: Mapping[str, object]) -> str:
    return f"event: {event['type']}\ndata: " if "type" in event else "data: "
