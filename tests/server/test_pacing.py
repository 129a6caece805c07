import asyncio

import pytest

from hexinfer.server.http.pacing import Pacer


@pytest.mark.parametrize(
    ("streams", "longest", "pause"),
    [(1, 0.05, 0.0025), (16, 0.05, 0.04), (99, 0.05, 0.05), (9, 0, 0)],
)
def test_the_pause_between_writes_grows_with_the_streams_up_to_a_limit(streams, longest, pause):
    async def times_of_wakings():
        loop, pacer, now, times = asyncio.get_running_loop(), Pacer(longest), 100.0, []
        loop.time = lambda: now
        loop.call_at = lambda when, wake: (times.append(when), loop.call_soon(wake))
        for _ in range(2):
            waiting = [asyncio.Event() for _ in range(streams)]
            for stream in waiting:
                pacer.wake(stream)
            for stream in waiting:
                await stream.wait()
        return [max(0, when - now) for when in times]

    assert asyncio.run(times_of_wakings()) == pytest.approx([0, pause])
