"""The layers whose inputs are spread over the ranks."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hexinfer.adapters import cpu_x86, reference
from hexinfer.domain import Platform
from support.adapters import FakeAdapter
from support.ranks import TakingTurns, split_layer

FIXTURES = Path(__file__).parents[2] / "data" / "llmcompressor"
SCHEMES = ["dynamic-symmetric", "dynamic-asymmetric", "static-symmetric", "static-asymmetric"]
LAYERS = ["model.layers.0.self_attn.o_proj", "model.layers.1.mlp.down_proj"]
BACKENDS = {"native": cpu_x86, "onednn": cpu_x86, "torch": reference}


def inputs(folder, name):
    """Each row's extremes lie with one rank, so a scale from another's columns would be wrong."""
    tensors = load_file(folder / "model.safetensors")
    outputs, width = tensors[f"{name}.weight"].shape
    torch.manual_seed(0)
    x = torch.randn(5, width)
    x[0, 0], x[1, -1], x[2, width // 2], x[3] = 9, -9, 30, 0
    return tensors, x, torch.randn(5, outputs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scheme", [*SCHEMES, "at load"])
def test_a_w8a8_layer_has_the_bits_of_size_1(biased_model, scheme, backend):
    at_load = scheme == "at load"
    folder = biased_model if at_load else FIXTURES / scheme
    options = {"linear_backend": backend, "quantization": "w8a8" if at_load else None}
    adapter = BACKENDS[backend].hexinfer_adapter()
    for name in LAYERS:
        _, x, residual = inputs(folder, name)
        [expected] = split_layer(folder, name, TakingTurns(1), x, residual, adapter, **options)
        assert not expected.equal(residual)
        for ranks in map(TakingTurns, (2, 4)):
            for found in split_layer(folder, name, ranks, x, residual, adapter, **options):
                assert found.view(torch.int32).equal(expected.view(torch.int32))
            # A rank's 24 or 48 inputs to o_proj cut through the rotation's blocks of 32.
            gathers = at_load and name.endswith("o_proj")
            assert ranks.reduced == (set() if gathers else {torch.int32})


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_adapter_without_int8_sums_gathers_to_the_same_bits(scheme):
    folder, name, ranks = FIXTURES / scheme, LAYERS[1], TakingTurns(4)
    gpu, (_, x, residual) = FakeAdapter(Platform(name="gpu")), inputs(folder, name)
    [expected] = split_layer(folder, name, TakingTurns(1), x, residual, gpu)
    for found in split_layer(folder, name, ranks, x, residual, gpu):
        assert found.view(torch.int32).equal(expected.view(torch.int32))
    assert not ranks.reduced


@pytest.mark.parametrize("name", LAYERS)
def test_a_summed_layer_adds_its_bias_and_residual_once(biased_model, name):
    gpu = FakeAdapter(Platform(name="gpu"))
    tensors, x, residual = inputs(biased_model, name)
    weight, bias = (tensors[f"{name}.{part}"].double() for part in ("weight", "bias"))
    for found in split_layer(biased_model, name, TakingTurns(4), x, residual, gpu):
        expected = x.double() @ weight.T + bias + residual
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5)
