"""The experts op's choices and bits. The contracts say that its results are right."""

import attrs
import pytest
import torch
from adapters.native.test_grouped_tiles import Draws, kernels_of

from hexinfer.adapters.shared.native.adapter import usable_isas
from hexinfer.domain import ExpertsSpec
from hexinfer.ports import Expert, Router, StepShape
from hexinfer.testing.contracts.groups import FORMATS, grouped_weight

pytestmark = pytest.mark.native

SPEC = ExpertsSpec(count=6, chosen=2, width=256, inner=64)


def results(isa, spec, router, experts, x, counts):
    op, out = kernels_of(isa).ops["experts"], torch.empty_like(x)
    command = op.bind(x, op.pack(spec, router, experts), out)
    for rows in counts:
        out.zero_()
        command.run(StepShape(rows))
        yield out[:rows].clone()


@pytest.mark.parametrize("isa", usable_isas())
def test_grouped_tiles_give_a_token_the_same_bits_however_many_share_its_experts(isa):
    wide, narrow = (SPEC.inner, SPEC.width), (SPEC.width, SPEC.inner)
    layers = [(wide, "q4_k"), (wide, "q4_0"), (narrow, "q8_0")]
    expert = Expert(*(grouped_weight(Draws(), *shape, FORMATS[name]) for shape, name in layers))
    rolled = attrs.evolve(expert.down, values=expert.down.values.roll(1, 0))
    given = (
        SPEC,
        Router(torch.randn(6, 256) / 16),
        [expert, attrs.evolve(expert, down=rolled)] * 3,
    )
    x = torch.randn(330, 256)
    (expected,) = results("portable", *given, x, [len(x)])
    for found in results(isa, *given, x, (1, 2, 45, len(x))):
        assert found.equal(expected[: len(found)]), f"{len(found)} rows"


@pytest.mark.parametrize("groups", [{}, {"groups": 3, "chosen_groups": 1}], ids=["plain", "groups"])
def test_of_equal_experts_the_first_are_chosen(groups):
    torch.manual_seed(0)
    experts = [Expert(*torch.randn(2, 64, 256), torch.randn(256, 64)) for _ in range(6)]
    spec, x = attrs.evolve(SPEC, normalized=True, **groups), torch.randn(9, 256)
    pair = attrs.evolve(SPEC, count=2, normalized=True)
    (expected,) = results("portable", pair, Router(torch.zeros(2, 256)), experts[:2], x, [9])
    for found in results("portable", spec, Router(torch.zeros(6, 256)), experts, x, (1, 9)):
        torch.testing.assert_close(found, expected[: len(found)], rtol=1e-5, atol=1e-3)
