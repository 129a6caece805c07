"""Ranks that torchrun, or anything that sets its variables, has started. Asking needs no torch."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

from ...domain.errors import HexinferError, one_line

if TYPE_CHECKING:
    from torch.distributed import Store

    from .group import TorchRanks

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_DEVICE_MASKS = ("CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
_ARRIVAL_SECONDS = 300
_POLL_SECONDS = 0.05


class Launch(NamedTuple):
    rank: int
    size: int
    local_rank: int
    neighbours: int


def find_launch(size: int) -> Launch | None:
    """None if this engine is on its own, and must start its workers itself."""
    if size == 1 or not all(os.environ.get(name) for name in _VARIABLES):
        return None
    rank, world = _number("RANK", 0), _number("WORLD_SIZE", 1)
    if world == 1:
        return None
    if world != size:
        raise HexinferError(
            f"torchrun has started {world} processes, and tensor_parallel_size times "
            f"pipeline_parallel_size is {size}. Make them equal."
        )
    launch = Launch(rank, size, _number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", 1))
    if rank >= size or not 0 < launch.neighbours <= size:
        raise HexinferError(f"RANK and LOCAL_WORLD_SIZE do not fit a WORLD_SIZE of {size}.")
    return launch


def require_distributed() -> None:
    import torch

    if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        raise HexinferError(
            f"torch {torch.__version__} was built without gloo, which joins the ranks. "
            "Install another build, or run with --tensor-parallel-size 1 and no --kv-role."
        )


def join_launch(launch: Launch, stages: int) -> TorchRanks:
    import torch.distributed as dist

    from .group import TorchRanks

    try:
        shared, _, _ = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"hexinfer/{attempt}", shared)
        if store.add(f"joined/{launch.rank}", 1) > 1:
            raise HexinferError(
                "Under torchrun the other ranks end with the first engine. Build one for each run."
            )
        _await_arrival(store, launch.size)
        return TorchRanks(
            store,
            launch.rank,
            launch.size,
            neighbours=launch.neighbours,
            host=_own_address(),
            stages=stages,
        )
    except (RuntimeError, OSError, ValueError) as error:
        raise HexinferError(
            f"Rank {launch.rank} could not meet the others ({one_line(error)}). Give --master-addr "
            "as an address that every machine can reach, or set GLOO_SOCKET_IFNAME."
        ) from None


def end_on_interrupt() -> None:
    """A follower sleeps inside gloo, where Python's own handler for Ctrl-C would never run."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def current_accelerator() -> int:
    import torch

    return torch.accelerator.current_device_index() if torch.accelerator.is_available() else 0


def take_accelerator(index: int) -> None:
    """Makes it the device that the adapters probe and open."""
    import torch

    if torch.accelerator.is_available() and index < torch.accelerator.device_count():
        torch.accelerator.set_device_index(index)


def confine_to_accelerators(indices: range) -> None:
    """Hides the others, before torch has looked. The indices count those that it would see."""
    for name in _DEVICE_MASKS:
        mask = os.environ.get(name)
        listed = mask.split(",") if mask else [str(index) for index in range(indices.stop)]
        os.environ[name] = ",".join(listed[indices.start : indices.stop])


def require_accelerators(count: int, flag: str = "the parallel sizes") -> None:
    import torch

    if torch.accelerator.is_available() and (found := torch.accelerator.device_count()) < count:
        raise HexinferError(
            f"The ranks on this machine need {count} GPUs, and torch sees {found}. "
            f"Lower {flag}, or use several machines."
        )


def _await_arrival(store: Store, size: int) -> None:
    deadline = time.monotonic() + _ARRIVAL_SECONDS
    for rank in range(size):
        while not store.check([f"joined/{rank}"]):
            if time.monotonic() > deadline:
                raise HexinferError(
                    f"Rank {rank} has not joined in {_ARRIVAL_SECONDS} s. Read its log, and run "
                    "the same command on every machine."
                )
            time.sleep(_POLL_SECONDS)


def _own_address() -> str | None:
    """The one that rank 0's machine is reached from. A host's name often stands for loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    family, kind, _, _, master = socket.getaddrinfo(
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as probe:
        probe.connect(master)  # it sends nothing, and only picks the route
        return str(probe.getsockname()[0])


def _number(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not (text.isascii() and text.isdigit()):
        raise HexinferError(f"{name} must be a whole number, not {text!r}.")
    return int(text)
