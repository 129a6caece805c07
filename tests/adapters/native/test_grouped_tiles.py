"""Grouped products on every ISA have the portable kernels' bits, whatever the batch.

The contracts say that they are right.
"""

import attrs
import pytest
import torch

from hexinfer.adapters.shared.native.adapter import usable_isas
from hexinfer.adapters.shared.native.runtime import native_kernels
from hexinfer.domain import DType, GroupFormat, HexinferError
from hexinfer.domain.model.quantization.at_load import FORMATS as AT_LOAD
from hexinfer.ports import QUANTIZE, KernelSettings, StepShape
from hexinfer.testing.contracts.groups import FORMATS, grouped_weight

pytestmark = pytest.mark.native

# Each side of the vector tiles, the matrix unit's strips and a block.
ROWS = (1, 2, 7, 15, 16, 31, 64, 99)
UNTOUCHED = 0.25


class Draws:
    """What `grouped_weight` needs of a harness."""

    def needs(self, *_):
        torch.manual_seed(0)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape)

    def normal(self, *shape, dtype):
        return torch.randn(shape, dtype=dtype)


def kernels_of(isa):
    return native_kernels(isa, KernelSettings(threads=2), "cpu_attn")


def products(isa, weight, x, counts):
    op, out = kernels_of(isa).linear, torch.empty(len(x), len(weight.values) + 1)
    packed = op.pack([weight])
    # Out of the arena, so that a sanitizer sees a read past the last panel.
    layer = attrs.evolve(packed.layers[0], panels=packed.layers[0].panels.clone())
    command = op.bind(x, attrs.evolve(packed, layers=(layer,)), out[:, :-1])
    for rows in counts:
        out.fill_(UNTOUCHED)
        command.run(StepShape(rows))
        assert (out[rows:] == UNTOUCHED).all() and (out[:, -1] == UNTOUCHED).all()
        yield out[:rows, :-1].view(torch.int32).clone()


def assert_portable_bits(isa, name, counts):
    weight, x = grouped_weight(Draws(), 33, 560, FORMATS[name]), torch.randn(counts[-1], 560)
    # The largest codes and inputs, which would overflow a sum that is too narrow.
    weight.values[0], x[0], x[1] = weight.values.max(), 3, -3
    (expected,) = products("portable", weight, x, counts[-1:])
    for found in products(isa, weight, x, counts):
        assert torch.equal(found, expected[: len(found)]), f"{len(found)} rows"


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize("name", FORMATS)
def test_a_batch_has_the_portable_bits(isa, name):
    assert_portable_bits(isa, name, ROWS)


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize("form", AT_LOAD, ids=lambda form: f"{form.bits} bits")
def test_quantising_at_load_gives_the_portable_bits(isa, form):
    values = torch.randn(5, 328, generator=torch.Generator().manual_seed(0)).bfloat16()
    found, expected = (
        kernels_of(each).ops[QUANTIZE].quantize(values, form, rotate=True)
        for each in (isa, "portable")
    )
    assert torch.equal(found.values, expected.values)
    for name, tensor in expected.groups.tensors.items():
        assert torch.equal(found.groups.tensors[name], tensor)


@pytest.mark.parametrize(
    "change",
    [
        {"format": GroupFormat(bits=5)},
        {"format": GroupFormat(bits=4, scales=DType.FLOAT32)},
        {"format": None},
        {"order": torch.full((64,), 64, dtype=torch.int32)},
        {"order": torch.arange(63, dtype=torch.int32)},
        {"rotation": 128},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_layer_that_does_not_fit_its_panels_is_refused(change):
    op = kernels_of("portable").linear
    packed = op.pack([grouped_weight(Draws(), 8, 64, FORMATS["q4_0"])])
    bad = attrs.evolve(packed, layers=(attrs.evolve(packed.layers[0], **change),))
    with pytest.raises(HexinferError):
        op.bind(torch.zeros(1, 64), bad, torch.zeros(1, 8))
