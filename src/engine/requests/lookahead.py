"""The penalties and masks that would apply to an answer if its draft tokens were right."""

from collections.abc import Callable
from typing import Protocol

import attrs

from .logit_edits import LogitEdits
from .token_filter import TokenFilter


class Constraints(Protocol):
    """On the choice of one token. A completion is those of its next."""

    @property
    def edits(self) -> LogitEdits: ...

    @property
    def filter(self) -> TokenFilter | None: ...

    def mask(self) -> int | None: ...

    def packed_mask(self) -> bytes | memoryview | None:
        """The same bits, if they are at hand as little-endian bytes."""


@attrs.frozen
class Lookahead:
    """Those after `token`. Its edits share places with the answer's, and last for one step."""

    token: int
    edits: LogitEdits
    filter: TokenFilter | None
    _mask_of: Callable[[TokenFilter | None], int | None]

    def mask(self) -> int | None:
        return self._mask_of(self.filter)

    def packed_mask(self) -> None:
        return None
