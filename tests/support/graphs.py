"""A CPU whose graphs are closures."""

from types import SimpleNamespace

import torch

from hexinfer.adapters.reference.attention import ReferenceAttention
from hexinfer.adapters.shared.torch_device import TorchDevice
from hexinfer.adapters.shared.triton.graphs import GraphProgram
from hexinfer.domain import Platform
from hexinfer.engine.runner.programs import EagerProgram
from hexinfer.ports import Kernels

from .adapters import FakeAdapter


def capturable(commands):
    """Each op's command, as a GPU's would be."""
    return [
        SimpleNamespace(run=each.run, capturable=not isinstance(each, EagerProgram))
        for each in commands
    ]


class Graphs(TorchDevice, ReferenceAttention):
    """Its graphs keep the values that one tensor of the batch had when they were captured."""

    asynchronous = True

    def __init__(self, stale):
        super().__init__()
        self.stale, self.replays, self.mixed = stale, 0, ()

    def attend(self, queries, spec, batch, cache, out):
        self.batch = batch
        return super().attend(queries, spec, batch, cache, out)

    def compile(self, commands):
        return GraphProgram(capturable(commands), (4, 2, 1), self.capture, self.mixed)

    def capture(self, work):
        tensor = getattr(self.batch, self.stale) if self.stale else torch.zeros(1)
        captured = tensor.clone()

        def replay():
            self.replays += 1
            current = tensor.clone()
            tensor.copy_(captured)
            work()
            tensor.copy_(current)

        return replay


def graphs_adapter(stale, devices):
    """Each rank that opens it adds a device of its own to `devices`."""

    def kernels():
        devices.append(device := Graphs(stale))
        return Kernels(device=device, attention={"reference": device})

    platform = Platform(name="graphs", graphs_by_default=True, captures_collectives=True)
    return FakeAdapter(platform, kernels)
