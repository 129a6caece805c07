"""A format's markers in Lark."""

import itertools
from collections.abc import Iterable

import attrs

from ...domain.chat.markers import GAPS, NAME, WORD, WORD_PATTERN, atoms
from .lark import Rules, literal

# Three in a row are still one gap to the parser.
_GAP = r"/[ \n\t]{1,20}/?"


@attrs.frozen
class Markup:
    rules: Rules
    _rigid: bool

    def gap(self, written: str = "") -> str:
        return literal(written.replace("~", "")) if self._rigid else _GAP

    def pattern(self, marker: str, name: str = "") -> str:
        """For use within a terminal. `name` is in Lark too."""
        parts: list[str] = []
        known = {NAME: name, WORD: f"/{WORD_PATTERN}/"}
        for is_gap, group in itertools.groupby(atoms(marker), GAPS.__contains__):
            run = list(group)
            texts = (known[atom] if atom in known else literal(atom) for atom in run)
            parts += [self.gap("".join(run))] if is_gap else texts
        return " ".join(parts)

    def text(self, marker: str, name: str = "") -> str:
        """For use within a rule."""
        return self.one_of([marker], name)

    def one_of(self, markers: Iterable[str], name: str = "", *, lazy: bool = False) -> str:
        """The gaps at their ends, which must be alike, stay outside the lexeme."""
        markers = list(markers)
        first, core = markers[0], markers[0].strip(GAPS)
        if not core:
            return self.gap(first) if first else ""
        before, after = (gap and self.gap(gap) for gap in first.split(core))
        body = " | ".join(self.pattern(marker.strip(GAPS), name) for marker in markers)
        if lazy:
            return f"{self.rules.lazy(f'{_GAP} ({body})')} {after}"
        return f"{before} {self.rules.terminal(body)} {after}"
