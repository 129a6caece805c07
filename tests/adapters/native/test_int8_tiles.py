"""int8 products on every ISA, at sizes on each side of a tile's and a block's edges."""

import attrs
import pytest
import torch

from hexinfer.adapters.shared.native.adapter import usable_isas
from hexinfer.adapters.shared.native.runtime import native_kernels
from hexinfer.ports import InputQuantization, KernelSettings, StepShape, Weight

pytestmark = [pytest.mark.native, pytest.mark.parametrize("isa", usable_isas())]

ROWS = (1, 3, 8, 9, 15, 16, 17, 31, 32, 33, 48, 49, 64, 65, 101)
UNTOUCHED = 0.25


def kernels_of(isa):
    return native_kernels(isa, KernelSettings(threads=3), "cpu_attn")


def random_int8(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-128, 128, shape, generator=generator, dtype=torch.int8)


def whole_number_product(isa, rows, inputs, outputs):
    """A command, the rows that it writes, and what they should be."""
    x, values, op = random_int8(rows, inputs), random_int8(outputs, inputs), kernels_of(isa).linear
    scheme = InputQuantization(scale=1.0)
    packed = op.pack([Weight(values=values, scale=torch.ones(outputs), inputs=scheme)])
    # Out of the arena, so that a sanitizer sees a read past the last panel.
    layer = attrs.evolve(packed.layers[0], panels=packed.layers[0].panels.clone())
    out = torch.empty(rows, outputs + 1)
    command = op.bind(x.float(), attrs.evolve(packed, layers=(layer,)), out[:, :outputs])
    return command, out, (x.long() @ values.long().T).float()


def assert_exact(command, out, expected, rows):
    out.fill_(UNTOUCHED)
    command.run(StepShape(rows))
    assert torch.equal(out[:rows, :-1], expected[:rows]), f"{rows} rows"
    assert (out[rows:] == UNTOUCHED).all() and (out[:, -1] == UNTOUCHED).all()


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [(1, 33), (17, 1), (48, 16), (63, 17), (64, 64), (65, 31), (239, 70), (570, 32), (2048, 9)],
)
def test_sums_are_exact_at_ragged_sizes(isa, inputs, outputs):
    product = whole_number_product(isa, max(ROWS), inputs, outputs)
    for rows in ROWS:
        assert_exact(*product, rows)


def test_sums_are_exact_across_blocks_of_rows(isa):
    assert_exact(*whole_number_product(isa, 130, 8200, 33), 130)


def test_torch_may_use_the_same_threads_between_products(isa):
    """On a processor with AMX, its bfloat16 product gives the tiles other shapes."""
    product, other = whole_number_product(isa, 40, 128, 96), torch.ones(70, 70).bfloat16()
    for _ in range(3):
        assert_exact(*product, 40)
        assert (other @ other == 70).all()


@pytest.mark.parametrize("inputs", [40, 200])
@pytest.mark.parametrize("gated", [False, True])
def test_a_batch_has_the_bits_of_portable_rows_taken_alone(isa, gated, inputs):
    torch.manual_seed(0)
    rows, outputs = 83, 45
    parts = [
        Weight(
            values=random_int8(outputs, inputs).roll(int(symmetric), 0),
            scale=torch.rand(outputs) / 500,
            bias=torch.randn(outputs),
            inputs=InputQuantization(symmetric=symmetric),
        )
        for symmetric in (False, True)
    ]
    x, start = torch.randn(rows, inputs), torch.randn(rows, outputs * (1 if gated else 2))

    def bits(isa, batch):
        kernels, out = kernels_of(isa), start.clone()
        op = kernels.gated_linear if gated else kernels.linear
        packed = op.pack(*parts) if gated else op.pack(parts)
        for some, into in zip(x.split(batch), out.split(batch), strict=True):
            residual = {} if gated else {"residual": into}
            op.bind(some, packed, into, **residual).run(StepShape(batch))
        return out.view(torch.int32)

    assert torch.equal(bits(isa, rows), bits("portable", 1))
