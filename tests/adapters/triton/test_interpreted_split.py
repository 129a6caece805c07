"""A layer split over ranks, on the Triton kernels in the interpreter."""

from pathlib import Path

import pytest
import torch

from hexinfer.adapters.shared.triton.tuning import Tuning
from support.ranks import TakingTurns, split_layer
from support.triton_ops import host_adapter

ADAPTER = host_adapter(Tuning(shared_memory=64 << 10, processors=4))
FIXTURES = Path(__file__).parents[2] / "data" / "llmcompressor"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def at_sizes_1_and_2(folder, width, **options):
    torch.manual_seed(0)
    x, residual = torch.randn(2, 3, width)
    name = "model.layers.0.self_attn.o_proj"
    return [
        split_layer(folder, name, TakingTurns(size), x, residual, ADAPTER, **options)
        for size in (1, 2)
    ]


@pytest.mark.parametrize("inputs", ["dynamic", "static"])
@pytest.mark.parametrize("symmetry", ["symmetric", "asymmetric"])
def test_a_w8a8_checkpoints_layer_has_the_bits_of_size_1(inputs, symmetry):
    [expected], found = at_sizes_1_and_2(FIXTURES / f"{inputs}-{symmetry}", 48, dtype="float16")
    assert [each.equal(expected) for each in found] == [True, True]


def test_so_has_a_layer_that_is_rotated_at_load(tiny_model):
    [expected], found = at_sizes_1_and_2(tiny_model, 96, quantization="w8a8")
    assert [each.equal(expected) for each in found] == [True, True]


def test_a_float_layer_sums_to_size_1s(tiny_model):
    [expected], found = at_sizes_1_and_2(tiny_model, 96)
    torch.testing.assert_close(found, [expected] * 2, rtol=0, atol=1e-5)
