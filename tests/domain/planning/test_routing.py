"""The routing table, on the XPU and CUDA adapters' own declarations."""

import json

import attrs
import pytest

from hexinfer.adapters.cuda import CudaAdapter
from hexinfer.adapters.xpu import XpuAdapter
from hexinfer.domain import (
    REFERENCE_BACKEND,
    AttentionKind,
    AttentionRequest,
    DType,
    HexinferError,
    KVDType,
    Platform,
    route_attention,
)
from hexinfer.domain.platform.profile_format import read_profile, write_profile
from support.planning import PROFILES, plan_on, refusal, suggestions

TURBOQUANT = tuple(dtype for dtype in KVDType if dtype.is_turboquant)
XPU, CUDA = XpuAdapter.platform, CudaAdapter.platform
PLAIN = AttentionRequest(dtype=DType.BFLOAT16, kv_dtype=KVDType.BFLOAT16, head_size=128)

TABLE = [
    *(({"kv_dtype": preset}, None, "turboquant", None) for preset in TURBOQUANT),
    ({"kind": AttentionKind.SPARSE_MLA}, None, "mla_sparse", None),
    ({"kind": AttentionKind.MLA}, None, "triton_mla", None),
    ({"kind": AttentionKind.MLA, "dtype": DType.FLOAT32}, None, "triton_mla", None),
    ({}, "triton_attn", "triton_attn", None),
    ({"prefix_lm": True}, "triton_attn", "triton_attn", None),
    ({"dtype": DType.FLOAT32}, "triton_attn", "triton_attn", None),
    ({"prefix_lm": True}, None, "triton_attn", "flash_attn lacks the prefix-LM mask"),
    ({"dtype": DType.FLOAT32}, None, "triton_attn", "flash_attn lacks float32"),
    ({"kv_dtype": KVDType.FP8_E4M3}, None, "flash_attn", None),
    ({}, None, "flash_attn", None),
]


@pytest.mark.parametrize(("changes", "chosen", "backend", "warning"), TABLE)
def test_xpu_routes_by_the_table(changes, chosen, backend, warning):
    decision = route_attention(XPU, attrs.evolve(PLAIN, **changes), chosen)
    assert decision.value.name == backend
    assert decision.warnings == ((f"Using {backend}: {warning}.",) if warning else ())


@pytest.mark.parametrize(("changes", "chosen", "backend", "warning"), TABLE)
def test_cuda_routes_the_same_without_flash_attn(changes, chosen, backend, warning):
    decision = route_attention(CUDA, attrs.evolve(PLAIN, **changes), chosen)
    assert (decision.value.name, decision.warnings) == (backend.replace("flash", "triton"), ())


@pytest.mark.parametrize(
    ("changes", "chosen", "backend"),
    [
        ({"kv_dtype": TURBOQUANT[0]}, "triton_attn", "turboquant"),
        ({"kind": AttentionKind.SPARSE_MLA}, "triton_attn", "mla_sparse"),
        ({"kind": AttentionKind.MLA}, "triton_attn", "triton_mla"),
        ({"dtype": DType.FLOAT32}, "flash_attn", "triton_attn"),
        ({}, "triton_mla", "flash_attn"),
    ],
)
def test_a_chosen_backend_that_cannot_serve_gives_way_with_a_warning(changes, chosen, backend):
    decision = route_attention(XPU, attrs.evolve(PLAIN, **changes), chosen)
    [warning] = decision.warnings
    assert decision.value.name == backend and f"{chosen} lacks" in warning


def test_a_name_is_accepted_in_any_letter_case():
    assert route_attention(XPU, PLAIN, "TRITON_Attn").value.name == "triton_attn"


def test_a_name_that_the_platform_lacks_is_refused_with_those_it_has():
    with pytest.raises(HexinferError, match="turboquant, mla_sparse, triton_mla, triton_attn, ref"):
        route_attention(CUDA, PLAIN, "flash_attn")


def test_when_none_serves_the_refusal_gives_each_ones_reason():
    with pytest.raises(HexinferError) as caught:
        route_attention(XPU, attrs.evolve(PLAIN, kv_dtype=TURBOQUANT[0], kind=AttentionKind.MLA))
    assert all(f"{backend.name} lacks" in str(caught.value) for backend in XPU.backends)


def test_heads_too_wide_for_the_kernels_run_on_the_reference_with_both_reasons():
    decision = route_attention(XPU, attrs.evolve(PLAIN, head_size=640))
    assert decision.value.name == "reference"
    assert [warning.split(": ")[1] for warning in decision.warnings] == [
        "flash_attn lacks head size 640.",
        "triton_attn lacks head size 640.",
    ]


def test_a_backend_that_is_not_installed_gives_way_on_that_machine_and_in_its_profile():
    missing = {"missing_backends": {"flash_attn": "its compiled kernels"}}
    device = attrs.evolve(PROFILES["arc-b580"][1], **missing)
    assert (
        read_profile(json.loads(json.dumps(write_profile("xpu", device))), "file").device == device
    )
    for chosen in ("Auto", "flash_attn"):
        plan = plan_on((XPU, device), attention_backend=chosen)
        assert plan.attention_backend == "triton_attn"
        assert "Using triton_attn: flash_attn lacks its compiled kernels." in plan.notes


def test_the_plan_routes_by_the_model_and_keeps_the_warning():
    target = (XPU, PROFILES["arc-b580"][1])
    assert plan_on(target).attention_backend == "flash_attn"
    plan = plan_on(target, enable_prompt_embeds=True)
    assert plan.attention_backend == "triton_attn"
    assert "Using triton_attn: flash_attn lacks the prefix-LM mask." in plan.notes


@pytest.mark.parametrize("profile", ["t4", "a100", "arc-b580"])
@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.FLOAT32])
@pytest.mark.parametrize("kv_dtype", [KVDType.FLOAT16, KVDType.INT8_PER_TOKEN_HEAD])
def test_the_flags_that_a_routing_refusal_suggests_are_accepted(profile, dtype, kv_dtype):
    only = attrs.evolve(REFERENCE_BACKEND, dtypes=(dtype,), kv_dtypes=(kv_dtype,))
    target = (Platform(name="narrow", backends=(only,)), PROFILES[profile][1])
    [flags] = suggestions(refusal(target, kv_cache_dtype="float32"))
    plan = plan_on(target, **flags)
    assert (plan.dtype, plan.kv_cache_dtype) == (dtype, kv_dtype)
