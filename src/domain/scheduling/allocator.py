"""What the scheduler asks of the cache."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from .sequence import TokenSequence


class Pool(Protocol):
    @property
    def total(self) -> int: ...

    @property
    def free(self) -> int: ...


class Loan(NamedTuple):
    number: int
    blocks: tuple[int, ...]
    """Entry by entry of the block tables, each group's block. Then those of the state's slot."""


class Hit(NamedTuple):
    blocks: int
    """How far the prefix cache takes every layer."""
    admit: Callable[[], bool]
    """Gives the sequence those blocks and room for its prompt, unless too few are free.

    The room is taken at once: half a prefill would only be thrown away.
    """
    next_step: bool = False
    """It rests on a snapshot that the step now being scheduled has yet to write."""


class Allocator(Protocol):
    """Hands the pool's blocks to sequences."""

    @property
    def pool(self) -> Pool: ...

    def look_up(self, sequence: TokenSequence) -> Hit: ...

    def grow(self, sequence: TokenSequence) -> bool:
        """Before each step: fits its blocks to its next tokens, or says that blocks ran out."""

    def stretch(self, sequence: TokenSequence, end: int) -> int:
        """Makes room up to `end`, as far as free blocks go, and returns how far that is."""

    def publish(self, sequence: TokenSequence, index: int) -> None:
        """Offers its next full block to the prefix cache."""

    def release(self, sequence: TokenSequence) -> None: ...

    def hold(self, number: int, sequence: TokenSequence, tokens: int) -> tuple[int, ...]:
        """Takes its own references to the blocks of so many tokens, and returns `Loan.blocks`."""

    def drop_hold(self, number: int) -> None: ...

    def reset(self) -> None:
        """Forgets everything but the holds."""
