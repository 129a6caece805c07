"""Where SYCL kernels are queued."""

from collections.abc import Callable

Launch = Callable[[int], None]
"""Queues kernels on the in-order `sycl::queue` at that address."""
Submit = Callable[[int, Launch], None]
"""Calls a launch with a queue of the device that has that index."""


def on_current_stream(index: int, launch: Launch) -> None:
    """It asks each time, since a graph is captured on a stream of its own."""
    import torch

    launch(torch.xpu.current_stream(index).sycl_queue)
