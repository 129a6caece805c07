"""Drafts on a CPU that acts as a GPU does: it runs ahead, and pads each step to a graph's size."""

import pytest

from hexinfer.adapters.shared.torch_device import TorchDevice, _CopiedMirror
from hexinfer.adapters.shared.triton.graphs import GraphProgram
from hexinfer.domain import Platform
from hexinfer.domain.planning.footprint import StepLimits
from hexinfer.ports import Kernels
from support.adapters import FakeAdapter
from support.drafting_devices import assert_drafts
from support.graphs import capturable

LIMITS = StepLimits(tokens=24, sequences=8)


class Mirror(_CopiedMirror):
    def download(self):
        return self.tensor.clone().numpy


class Padding(TorchDevice):
    asynchronous = True

    def __init__(self):
        super().__init__()
        self.replays = []

    def mirror(self, rows, columns, dtype):
        return Mirror(self.zeros((rows, columns), dtype))

    def compile(self, commands):
        number = len(self.replays)
        self.replays.append(0)

        def capture(work):
            def replay():
                self.replays[number] += 1
                work()

            return replay

        return GraphProgram(
            capturable(commands), LIMITS.graph_buckets, capture, LIMITS.mixed_buckets
        )


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_the_target_and_the_draft_both_replay_graphs(tiny_model, tmp_path, method):
    device = Padding()
    platform = Platform(name="gpu", graphs_by_default=True, mixed_graphs=True)
    adapter = FakeAdapter(platform, lambda: Kernels(device=device))
    plan = assert_drafts(method, tiny_model, tmp_path, adapters=[adapter])
    at_start_up = 2 * len(LIMITS.graph_buckets) + len(LIMITS.mixed_buckets)
    assert plan.graphs and plan.draft.graphs
    assert sum(replays > at_start_up for replays in device.replays) == 2
