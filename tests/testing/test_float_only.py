"""An adapter whose linear ops have no int8 passes the contracts, and is never handed any."""

import pytest

from hexinfer import LLM, HexinferError
from hexinfer.adapters.reference.ops.gated_linear import ReferenceGatedLinear
from hexinfer.adapters.reference.ops.linear import ReferenceLinear
from hexinfer.domain import LinearBackendSpec, Op, Platform, WeightFormat
from hexinfer.ports import Kernels
from hexinfer.self_check import check_kernels
from hexinfer.testing import AdapterContract
from support.adapters import FakeAdapter
from support.families import contract


def assert_floats(parts):
    assert not any(part.quantize or part.scale is not None for part in parts)


class FloatLinear(ReferenceLinear):
    def pack(self, parts):
        assert_floats(parts)
        return super().pack(parts)


class FloatGatedLinear(ReferenceGatedLinear):
    def pack(self, gate, up):
        assert_floats([gate, up])
        return super().pack(gate, up)


FLOAT_ONLY = FakeAdapter(
    Platform(
        name="floats",
        ops=frozenset({Op.LINEAR, Op.GATED_LINEAR}),
        linear_backends=(LinearBackendSpec(name="mine", weight_formats=(WeightFormat.FLOAT,)),),
        host_memory=True,
    ),
    lambda: Kernels(linear=FloatLinear("cpu"), gated_linear=FloatGatedLinear("cpu")),
)


class TestFloatOnly(AdapterContract):
    adapter = FLOAT_ONLY
    dtypes = kv_dtypes = ("float32",)
    layouts = ("NHD",)


def test_it_passes_the_self_check():
    assert check_kernels(FLOAT_ONLY) == []


def test_w8a8_is_refused_by_name(tiny_model):
    with pytest.raises(HexinferError, match="mine linear backend lacks W8A8"):
        LLM(tiny_model, adapters=[FLOAT_ONLY], quantization="w8a8")


def test_the_plan_names_the_ops_that_a_family_borrows(tmp_path):
    folder = contract("gemma2").tiny_model(tmp_path).save(tmp_path)
    with LLM(folder, adapters=[FLOAT_ONLY]) as llm:
        assert llm.plan.decisions["reference_ops"].value == "embed, sample, geglu, rms_norm, scale"
