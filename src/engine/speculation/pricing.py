"""What time is worth in tokens, from the steps that the engine has timed."""

from ...domain.planning.plan import Plan
from ...domain.speculation.costs import RunCosts
from .proposer import Prices

# About how many rows of arithmetic take as long as reading the weights.
_FREE_ROWS_ON_CPUS = 8
_FREE_ROWS_ELSEWHERE = 64
# The host has work for each row too. And a device that runs ahead stops doing so for a draft.
_LEAST_CHANCE = 0.1
_LEAST_TO_WAIT_FOR = 0.3
# How much of the speed-up so far it keeps at each step.
_MEMORY = 0.95


class Pricing:
    def __init__(self, plan: Plan) -> None:
        config, on_host = plan.options.speculative_config, plan.platform.host_memory
        self.free_rows = _FREE_ROWS_ON_CPUS if on_host else _FREE_ROWS_ELSEWHERE
        self.steps = RunCosts(self.free_rows)
        """In seconds."""
        self._adaptive = bool(config and config.adaptive)
        self._least_first = _LEAST_CHANCE if on_host else _LEAST_TO_WAIT_FOR
        self._tokens = self._time = 1.0

    def prices(self, batch: int) -> Prices:
        """For a step that has so many rows before any draft."""
        if not self._adaptive:
            return Prices()
        step = batch * max(1.0, self._tokens / self._time)
        row = max(_LEAST_CHANCE, step * self.steps[batch].row)
        # No draft token takes longer than a step of its own would, so a sure one always pays.
        return Prices(step, min(row, 0.99), min(max(row, self._least_first), 0.99))

    def expect(self, batch: int, extra: int, accepted: float, drafting: float) -> None:
        """The faster that drafts make decoding, the more tokens a wasted moment costs."""
        time = 1 + extra * self.steps[batch].row + drafting
        self._tokens += (1 + accepted / batch - self._tokens) * (1 - _MEMORY)
        self._time += (time - self._time) * (1 - _MEMORY)
