"""Where each of a machine's replicas runs: on GPUs of its own, or on cores near one memory."""

import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from ..adapters.distributed.launcher import confine_to_accelerators, require_accelerators
from ..adapters.shared.host import share_cpus
from ..domain import EngineOptions
from .build import plan_model
from .sources import open_checkpoint, open_source


class Placement(NamedTuple):
    options: EngineOptions
    cpus: Sequence[int] = ()
    accelerators: range = range(0)

    def take(self) -> None:
        """In a new process, before it starts a thread or opens a device."""
        if self.cpus and sys.platform == "linux":
            os.sched_setaffinity(0, self.cpus)
        if self.accelerators:
            confine_to_accelerators(self.accelerators)


def place_replicas(model: str, options: EngineOptions) -> list[Placement]:
    """It opens the device, so a process that is to hold no GPU memory leaves it to another."""
    plan, count = plan_model(model, options), options.data_parallel_size
    own = attrs.evolve(options, device=plan.decisions["adapter"].value)
    if plan.platform.host_memory:
        own = attrs.evolve(own, threads=plan.threads)
        places = [Placement(own, cpus) for cpus in share_cpus(count)]
    else:
        each = options.world_size
        require_accelerators(count * each, "--data-parallel-size")
        places = [Placement(own, (), range(n * each, (n + 1) * each)) for n in range(count)]
    open_checkpoint(open_source(model, options), options)  # so that only one downloads it
    return places
