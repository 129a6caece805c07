"""What the prefix cache knows tokens and blocks by."""

import struct
from array import array
from collections.abc import Sequence
from typing import cast

CacheKey = int | bytes
"""A token's id, or a digest where more than its id decides its keys and values."""

BlockKey = bytes | tuple[CacheKey, ...]
"""A block's ids, packed to hash and compare quickly; or its keys, if one does not pack."""


def block_key(keys: Sequence[CacheKey]) -> BlockKey:
    return _packed(keys) or tuple(keys)


def block_keys(keys: Sequence[CacheKey], block_size: int) -> Sequence[BlockKey]:
    """That of each full block."""
    count = len(keys) // block_size
    if packed := _packed(keys):
        return struct.unpack_from(f"{len(packed) // len(keys) * block_size}s" * count, packed)
    return [block_key(keys[n * block_size : (n + 1) * block_size]) for n in range(count)]


def _packed(keys: Sequence[CacheKey]) -> bytes | None:
    try:
        return array("I", cast(Sequence[int], keys)).tobytes()
    except (TypeError, OverflowError):
        return None
