"""Advancing many matchers at once, on llguidance's own threads and without the GIL."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...domain.errors import RequestError
from ...ports import Matcher
from .matchers import GrammarMatcher

if TYPE_CHECKING:
    from llguidance import LLExecutor

# Most masks take 20 µs, and waking a thread takes longer. The threads are for the dear ones.
_MOST_THREADS = 4
# For fewer, waking the threads takes longer than the masks do.
_FEWEST_MATCHERS = 4


class MatcherBatches:
    """Batches that overlap have their own threads, so that a slow one delays no other."""

    def __init__(self) -> None:
        self._threads = max(1, min(_MOST_THREADS, (os.cpu_count() or 1) // 2))
        self._idle: dict[int, list[LLExecutor]] = {}  # by process: threads do not survive a fork

    def advance(self, steps: Sequence[tuple[Matcher, int]]) -> list[RequestError | None]:
        plain = {
            place: (matcher, token)
            for place, (matcher, token) in enumerate(steps)
            if isinstance(matcher, GrammarMatcher) and not matcher.in_input
        }
        masks = {}
        if len(plain) >= _FEWEST_MATCHERS:
            masks = dict(zip(plain, self._masks([*plain.values()]), strict=True))
        refusals: list[RequestError | None] = [None] * len(steps)
        for place, (matcher, token) in enumerate(steps):
            try:
                if place in masks:
                    plain[place][0].advanced(token, masks[place])
                else:
                    matcher.advance(token)
            except RequestError as error:
                refusals[place] = error
        return refusals

    def _masks(self, steps: Sequence[tuple[GrammarMatcher, int]]) -> list[memoryview]:
        import numpy as np
        from llguidance import LLExecutor
        from llguidance.numpy import consume_token_par, fill_next_token_bitmask_par

        idle = self._idle.setdefault(os.getpid(), [])
        try:
            executor = idle.pop()
        except IndexError:
            executor = LLExecutor(self._threads)
        size = steps[0][0].mask_bytes
        block = np.empty((len(steps), size // 4), np.int32)
        consume_token_par(executor, [(matcher.inner, token) for matcher, token in steps])
        rows = [(matcher.inner, row) for row, (matcher, _) in enumerate(steps)]
        fill_next_token_bitmask_par(executor, rows, block)
        idle.append(executor)
        flat = block.data.cast("B")
        return [flat[start : start + size] for start in range(0, len(flat), size)]
