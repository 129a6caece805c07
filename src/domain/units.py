"""Sizes in bytes, as people read and type them."""

import re

from .errors import HexinferError

MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", GIB), ("MiB", MIB), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} bytes"


def parse_bytes(name: str, text: str) -> int:
    """Reads `512MiB` or `2GB`. A bare letter is as in vLLM: `2G` is binary and `2g` decimal."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise HexinferError(f"{name} must be a size such as 1073741824 or 2GiB, not {text!r}.")
    number, prefix, infix = match.groups()
    if prefix is None:
        return int(float(number))
    binary = bool(infix) or (prefix.isupper() and text.strip().endswith(prefix))
    unit: int = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
    return int(float(number) * unit)
