"""Which prompts a replica has seen, guessed from the requests' text: a router has no tokenizer."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..schema import JsonObject

_BLOCK = 64
"""Characters."""
# In the order in which they come in a prompt, or keep caches apart.
_FIELDS = ("model", "cache_salt", "tools", "system", "instructions", "messages", "input", "prompt")
# Clients change these between turns, and the prompt stays the same.
_NOT_PROMPT = ("type", "cache_control", "id", "status")
_IMAGES = ("url", "image_url", "data")
_MARKS_A_DOUBLING = 8
_MOST_MARKS = 1 << 16


class Match(NamedTuple):
    blocks: int
    continues: bool
    """Whether one earlier prompt ended just there, as a conversation's last turn did."""


def block_hashes(values: JsonObject, owner: str) -> list[int]:
    """One for each whole block of the prompt's text. Each covers all that comes before it too."""
    text = "\0".join(_leaves([values.get(name) for name in _FIELDS]))
    blocks = (text[end - _BLOCK : end] for end in range(_BLOCK, len(text) + 1, _BLOCK))
    # Python salts its hashes, so no client can aim at another's.
    return list(itertools.accumulate(blocks, lambda *both: hash(both), initial=hash(owner)))[1:]


def _leaves(value: object, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, each in value.items():
            if name not in _NOT_PROMPT:
                yield from _leaves(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    elif value is not None:
        yield str(hash(value) if key in _IMAGES else value)


class SeenPrompts:
    """It keeps a prompt's last block and ever fewer of the others, and forgets the oldest."""

    def __init__(self) -> None:
        self._ends: OrderedDict[int, int] = OrderedDict()
        """How many prompts have ended at each block."""

    def add(self, hashes: Sequence[int]) -> None:
        count = 1
        while count < len(hashes):
            self._touch(hashes[count - 1], 0)
            count += max(1, count // _MARKS_A_DOUBLING)
        if hashes:
            self._touch(hashes[-1], 1)
        while len(self._ends) > _MOST_MARKS:
            self._ends.popitem(last=False)

    def match(self, hashes: Sequence[int]) -> Match:
        for count in range(len(hashes), 0, -1):
            if (ends := self._ends.get(hashes[count - 1])) is not None:
                return Match(count, ends == 1)
        return Match(0, continues=False)

    def clear(self) -> None:
        self._ends.clear()

    def _touch(self, block: int, ends: int) -> None:
        self._ends[block] = self._ends.pop(block, 0) + ends
