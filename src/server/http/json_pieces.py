"""JSON in which an iterator stands for a list, so that a long one is never in memory whole."""

import itertools
import json
from collections.abc import Iterable, Iterator

_ITEMS_AT_ONCE = 64
_CHUNK_BYTES = 1 << 18

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode


class LargeItems:
    """A list whose items are each written in pieces."""

    def __init__(self, items: Iterable[object]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[object]:
        return iter(self._items)


def pieces(value: object) -> Iterator[str]:
    """The same text as `encode`, which holds the GIL until it ends."""
    if isinstance(value, dict):
        yield "{"
        for place, (name, item) in enumerate(value.items()):
            yield f"{',' if place else ''}{encode(name)}:"
            yield from pieces(item)
        yield "}"
    elif isinstance(value, LargeItems):
        yield "["
        for place, item in enumerate(value):
            yield "," if place else ""
            yield from pieces(item)
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        separator = ""
        while items := list(itertools.islice(value, _ITEMS_AT_ONCE)):
            yield separator + encode(items)[1:-1]
            separator = ","
        yield "]"
    else:
        yield encode(value)


def next_chunk(texts: Iterable[str]) -> tuple[bytes, bool]:
    """As many of them as are worth one write, and whether more may follow."""
    chunk = bytearray()
    for text in texts:
        chunk += text.encode()
        if len(chunk) >= _CHUNK_BYTES:
            return bytes(chunk), True
    return bytes(chunk), False
