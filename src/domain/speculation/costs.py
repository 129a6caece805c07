"""What a run of a model costs, learnt from the runs so far.

Each figure is a median of the latest, so a cold start or a busy neighbour does not move it.
"""

import statistics
from collections import deque

_RUNS_KEPT = 9
_SLOPES_KEPT = 31
# An assumption counts as this many measurements.
_ASSUMED = 3
# So many runs with no new slope bring back one that is assumed. A row that once seemed dear would
# otherwise never be tried again.
_STALE = 32
_CHEAPEST_ROW = 0.002


class RunCost:
    """For batches of about one size, a run takes `plain * (1 + row * extra rows)`."""

    def __init__(self, row: float, plain: float = 0) -> None:
        self.plain, self.row = plain, row
        self._assumed_row = row
        self._plains = deque([plain] * _ASSUMED if plain else (), _RUNS_KEPT)
        self._slopes = deque([row] * _ASSUMED, _SLOPES_KEPT)
        self._last = (0, 0, 0.0)
        self._since_slope = 0

    def note(self, batch: int, extra: int, time: float) -> None:
        """A slope is taken between neighbours, whose contexts are all but the same."""
        (last_batch, last_extra, last_time), self._last = self._last, (batch, extra, time)
        self._since_slope += 1
        if batch == last_batch and extra != last_extra and self.plain:
            self._add_slope((time - last_time) / (extra - last_extra) / self.plain)
        elif self._since_slope > _STALE:
            self._add_slope(self._assumed_row)
        self._plains.append(time / (1 + self.row * extra))
        self.plain = statistics.median_low(self._plains)

    def _add_slope(self, slope: float) -> None:
        self._slopes.append(slope)
        self._since_slope = 0
        self.row = max(_CHEAPEST_ROW, statistics.median_low(self._slopes))


class RunCosts:
    """By the size of the batch, to the power of two."""

    def __init__(self, free_rows: int, plain: float = 0) -> None:
        """It first assumes that reading the weights takes as long as `free_rows` of arithmetic."""
        self._free_rows, self._plain = free_rows, plain
        self._costs: dict[int, RunCost] = {}

    def __getitem__(self, batch: int) -> RunCost:
        size = batch.bit_length()
        if size not in self._costs:
            self._costs[size] = RunCost(1 / (batch + self._free_rows), self._plain)
        return self._costs[size]
