"""The periodic line of rates."""

import asyncio
import logging
import time

from ...engine import AsyncEngine
from .metrics import Metrics

rate_log = logging.getLogger("hexinfer.activity.rates")


async def log_rates(engine: AsyncEngine, metrics: Metrics, interval: float) -> None:
    """Runs until it is cancelled. An idle server writes nothing."""

    def totals() -> tuple[float, ...]:
        stats = engine.stats()
        return time.monotonic(), *metrics.token_totals(), stats.prefix_queries, stats.prefix_hits

    before = totals()
    while True:
        await asyncio.sleep(interval)
        now, stats = totals(), engine.stats()
        seconds, prompt, output, queries, hits = (a - b for a, b in zip(now, before, strict=True))
        before = now
        if prompt or output or stats.running or stats.waiting:
            rate_log.info(
                "prompt %.1f tokens/s, output %.1f tokens/s, running %d, waiting %d, "
                "KV cache %.0f%% full, prefix cache hits %.0f%%",
                *(prompt / seconds, output / seconds, stats.running, stats.waiting),
                *(100 * stats.used_blocks / stats.total_blocks, 100 * hits / (queries or 1)),
            )
