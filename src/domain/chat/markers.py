"""The fixed text of a format, in a notation from which regexes and grammars are both made.

A space or a newline stands for any run of whitespace, and so does `~`, which is written as nothing.
`NAME` is a tool's name or a key, and `WORD` an identifier. Everything else is literal.
"""

import functools
import re
from typing import NamedTuple

NAME, WORD = "NAME", "WORD"
GAPS = " \n~"
NAME_PATTERN = r'[^\x00-\x1f<>"(){}\[\]\\]{1,256}'
WORD_PATTERN = "[A-Za-z0-9_.-]{1,64}"
# Bounded, so that text is never held back for long.
_GAP_PATTERN = r"\s{0,64}"


class Patterns(NamedTuple):
    whole: re.Pattern[str]
    """Its group is the name, if there is one."""
    begun: re.Pattern[str]
    """Matches a text that ends within the marker."""


def atoms(marker: str) -> list[str]:
    return list(filter(None, re.split(f"({NAME}|{WORD}|[{GAPS}])", marker)))


def spelled(marker: str, name: str = "") -> str:
    return marker.replace("~", "").replace(NAME, name)


@functools.cache
def patterns(marker: str) -> Patterns:
    whole, begun = "", ""
    parts = atoms(marker.rstrip(GAPS))
    for place, atom in enumerate(parts, start=1):
        if atom in GAPS:
            gap = "" if whole.endswith(_GAP_PATTERN) else _GAP_PATTERN
            whole, begun = whole + gap, begun + gap
        elif atom in (NAME, WORD):
            lazy = "?" * (place < len(parts))
            whole += f"({NAME_PATTERN}{lazy})" if atom == NAME else WORD_PATTERN
            begun += rf"(?:{NAME_PATTERN if atom == NAME else WORD_PATTERN}|\Z)"
        else:
            whole += re.escape(atom)
            begun += "".join(rf"(?:{re.escape(letter)}|\Z)" for letter in atom)
    return Patterns(re.compile(whole), re.compile(rf"{begun}\Z"))


@functools.cache
def any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Finds the first place where one of them stands or has begun, or else the text's end."""
    options = [each.pattern for marker in markers for each in patterns(marker)]
    return re.compile("|".join([*options, r"\Z"]))
