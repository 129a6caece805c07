"""The collective port on a torch.distributed group."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

_DATA_TAG, _ALL_SENT_TAG, _ALL_RECEIVED_TAG = 2, 3, 4
# A socket takes up to this many bytes in one write, so no rank ends in the middle of them.
_SHORT_BYTES = 64 << 10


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


class GlooCollective:
    """Sends straight to each rank.

    gloo's own rings take a hop or two for every rank, and miss a rank that ends within a message.
    """

    def __init__(self, group: Any, guard: Callable[[], AbstractContextManager[None]]) -> None:
        self._group, self._guard = group, guard
        self._rank: int = group.rank()
        self._size: int = group.size()
        self._mark = torch.zeros(1, dtype=torch.uint8, device="cpu")

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        places = out.view(self._size, -1)
        places[self._rank] = part
        self._exchange(self._to_all(part), dict(enumerate(places)), part.nbytes)

    def all_reduce(self, values: Tensor) -> None:
        """Each rank adds up all of a short tensor, or its own run of a long one."""
        flat = values.view(-1)
        short = flat.nbytes <= _SHORT_BYTES
        runs = self._to_all(flat) if short else dict(enumerate(flat.tensor_split(self._size)))
        own, longest = runs[self._rank], runs[0].nbytes
        terms = own.new_empty(self._size, len(own))
        terms[self._rank] = own
        self._exchange(runs, dict(enumerate(terms)), longest)
        own.copy_(terms[0])
        for term in terms[1:]:  # `sum` would start from +0, and lose a zero's sign
            own += term
        if not short:
            self._exchange(self._to_all(own), runs, longest)

    def broadcast(self, values: Tensor) -> None:
        sent, received = ({}, {0: values}) if self._rank else (self._to_all(values), {})
        self._exchange(sent, received, values.nbytes)

    def _to_all(self, values: Tensor) -> dict[int, Tensor]:
        return dict.fromkeys(range(self._size), values)

    def _exchange(
        self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor], longest: int
    ) -> None:
        """By rank, this one's entries apart. Every rank must give the same `longest`, in bytes."""
        with self._guard():
            works = self._start(self._group.recv, received, _DATA_TAG)
            works += self._start(self._group.send, sent, _DATA_TAG)
            # A closed socket fails only the messages that have not begun. So wait for marks, which
            # queue behind the data: one follows what a peer sends, and one answers what it gets.
            for tag in (_ALL_SENT_TAG, _ALL_RECEIVED_TAG) if longest > _SHORT_BYTES else ():
                marks = dict.fromkeys({*sent, *received}, self._mark)
                heard = self._start(self._group.recv, marks, tag)
                works += self._start(self._group.send, marks, tag)
                for work in heard:
                    work.wait()
            for work in works:
                work.wait()

    def _start(self, call: Callable[..., Any], parts: Mapping[int, Tensor], tag: int) -> list[Any]:
        return [call([part], rank, tag) for rank, part in parts.items() if rank != self._rank]
