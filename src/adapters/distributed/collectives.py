"""The collective port on a torch.distributed group."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

_GATHER_TAG = 2
# Up to this many bytes from all ranks together, a sum waits on hops and not on bandwidth.
_LATENCY_BOUND_BYTES = 512 << 10


class TorchCollective:
    def __init__(self, group: Any, guard: Callable[[], AbstractContextManager[None]]) -> None:
        self._group, self._guard = group, guard

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        with self._guard():
            self._group._allgather_base(out, part).wait()

    def all_reduce(self, values: Tensor) -> None:
        with self._guard():
            self._group.allreduce([values]).wait()

    def broadcast(self, values: Tensor) -> None:
        with self._guard():
            self._group.broadcast([values]).wait()


class GlooCollective(TorchCollective):
    """Takes one hop where gloo's rings take one or two for each other rank."""

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        group, rank = self._group, self._group.rank()
        places = out.view(group.size(), -1).unbind()
        others = [other for other in range(len(places)) if other != rank]
        with self._guard():
            works = [group.recv([places[other]], other, _GATHER_TAG) for other in others]
            works += [group.send([part], other, _GATHER_TAG) for other in others]
            places[rank].copy_(part)
            for work in works:
                work.wait()

    def all_reduce(self, values: Tensor) -> None:
        size = self._group.size()
        if size * values.nbytes > _LATENCY_BOUND_BYTES:
            super().all_reduce(values)
            return
        terms = values.new_empty(size, values.numel())
        self.all_gather(terms.view(-1), values.view(-1))
        total = values.view(-1).copy_(terms[0])
        for term in terms[1:]:  # `sum` would start from +0, and lose a zero's sign
            total += term
