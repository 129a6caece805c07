"""Messages of any length, from a gloo group's first rank to its others."""

import torch
from torch import Tensor

from .collectives import GlooCollective

LENGTH_BYTES = 8
# A message that fits here, after its length, takes one exchange.
_FRAME = 16 << 10


class Channel:
    def __init__(self, group: GlooCollective) -> None:
        self._group = group
        self._frame = torch.zeros(_FRAME, dtype=torch.uint8, device="cpu")

    def send(self, message: bytes) -> None:
        length = len(message).to_bytes(LENGTH_BYTES, "little")
        framed = as_tensor(length + message.ljust(_FRAME - LENGTH_BYTES))
        self._group.broadcast(framed[:_FRAME])
        if len(framed) > _FRAME:
            self._group.broadcast(framed[_FRAME:])

    def receive(self) -> bytes:
        self._group.broadcast(self._frame)
        framed = self._frame.numpy().tobytes()
        end = LENGTH_BYTES + int.from_bytes(framed[:LENGTH_BYTES], "little")
        if end > _FRAME:
            rest = self._frame.new_empty(end - _FRAME)
            self._group.broadcast(rest)
            framed += rest.numpy().tobytes()
        return framed[LENGTH_BYTES:end]


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
