"""The kernels that take bfloat16 through a matrix unit: AMX, or its software model."""

import attrs
import pytest
import torch
from adapters.native.test_int8_tiles import ROWS, UNTOUCHED, kernels_of
from adapters.native.test_invariance import Run, model  # noqa: F401

from hexinfer import SamplingParams
from hexinfer.adapters import cpu_x86
from hexinfer.adapters.shared.native import adapter as native
from hexinfer.ports import StepShape, Weight
from hexinfer.testing import AdapterContract
from hexinfer.testing.harness.harness import Harness
from support.models import random_prompt

pytestmark = pytest.mark.native

VARIANTS = native.bfloat16_variants()
each_variant = pytest.mark.parametrize("isa", VARIANTS.values())
ON_TILES = ("test_linear", "test_gated_linear", "test_embed", "test_experts", "test_attend")


class TilesContract(AdapterContract):
    """The contracts of the ops that use the tiles, held as a device with bfloat16 inputs is."""

    __test__ = False
    dtypes = kv_dtypes = ("bfloat16",)
    linear_backends, attention_backends = ("native",), ("cpu_attn",)

    @pytest.fixture
    def harness(self, request):
        harness = Harness(self.adapter, request.param, self.threads)
        harness.eps = torch.finfo(torch.bfloat16).eps
        return harness


for variant in VARIANTS.values():
    others = [each for each in dir(AdapterContract) if each.startswith("test_")]
    members = {each: None for each in others if not each.startswith(ON_TILES)}
    members |= {"__test__": True, "adapter": attrs.evolve(cpu_x86.hexinfer_adapter(), isa=variant)}
    globals()[f"Test_{variant}"] = type(f"Test_{variant}", (TilesContract,), members)


def in_the_manuals_order(x, weights):
    """In each 32 inputs the even ones are summed, then the odd ones, and both join the total."""
    products = x.bfloat16().float()[:, None] * weights.float()  # exact
    total = torch.zeros(len(x), len(weights))
    for step in products.split(32, -1):
        even, odd = (sum(step[..., first::2].unbind(-1)) for first in (0, 1))
        total += even + odd
    return total


@each_variant
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(1, 33), (17, 1), (32, 16), (47, 64), (239, 70), (4096, 9)]
)
def test_any_number_of_rows_is_summed_in_the_manuals_order(isa, inputs, outputs):
    torch.manual_seed(0)
    x, weights = torch.randn(max(ROWS), inputs), torch.randn(outputs, inputs).bfloat16()
    op, out = kernels_of(isa).linear, torch.empty(len(x), outputs + 1)
    packed = op.pack([Weight(values=weights)])
    # Out of the arena, so that a sanitizer sees a read past the last panel.
    layer = attrs.evolve(packed.layers[0], panels=packed.layers[0].panels.clone())
    command = op.bind(x, attrs.evolve(packed, layers=(layer,)), out[:, :outputs])
    expected = in_the_manuals_order(x, weights)
    for rows in ROWS:
        out.fill_(UNTOUCHED)
        command.run(StepShape(rows))
        assert out[:rows, :-1].equal(expected[:rows]), f"{rows} rows"
        assert (out[rows:] == UNTOUCHED).all() and (out[:, -1] == UNTOUCHED).all()


@each_variant
@pytest.mark.parametrize("other", [{}, {"quantize": True}], ids=["float32", "int8"])
@pytest.mark.parametrize("order", [1, -1], ids=["gate", "up"])
def test_one_half_of_a_gated_layer_may_be_bfloat16(isa, other, order):
    torch.manual_seed(0)
    x, values, kernels = torch.randn(45, 70), torch.randn(2, 40, 70) / 8, kernels_of(isa)
    parts = [Weight(values=values[0].bfloat16()), Weight(values=values[1], **other)][::order]
    apart, out = torch.empty(45, 80), torch.empty(45, 40)
    kernels.linear.bind(x, kernels.linear.pack(parts), apart).run(StepShape(45))
    kernels.gated_linear.bind(x, kernels.gated_linear.pack(*parts), out).run(StepShape(45))
    torch.testing.assert_close(out, torch.nn.functional.silu(apart[:, :40]) * apart[:, 40:])


@each_variant
def test_the_batch_the_chunk_and_the_cache_change_no_bit(model, isa):  # noqa: F811
    alone = Run(model, {"threads": 1}, isa)
    expected = alone.answer()
    assert alone.answer() == expected and alone.engine.stats().prefix_hits
    assert Run(model, {"max_num_batched_tokens": 1, "threads": 3}, isa).answer() == expected
    others = [(random_prompt(1 + 7 * i, i), SamplingParams(max_tokens=9 + i)) for i in range(5)]
    options = {"max_num_batched_tokens": 45, "block_size": 7, "kv_cache_layout": "NHD"}
    assert Run(model, options, isa).answer(others) == expected


@pytest.mark.parametrize(("exact", "isa"), VARIANTS.items())
def test_only_float_weights_get_them_unasked(model, monkeypatch, exact, isa):  # noqa: F811
    monkeypatch.delenv(native.ISA_VARIABLE, raising=False)
    monkeypatch.setattr(native, "usable_isas", lambda: [exact, "portable"])
    for options, chosen in (({}, isa), ({"quantization": "w8a8"}, exact)):
        answers = {name: Run(model, options, name).answer() for name in (None, exact, isa)}
        assert answers[None] == answers[chosen] and answers[exact] != answers[isa]
