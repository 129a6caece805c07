"""What the plan says of each preset, before anything is loaded."""

import pytest

from hexinfer.domain import DType
from support.planning import LLAMA_8B, PROFILES, model_spec, plan_on, refusal, suggestions

SLOTS = {"k8v4": 196, "4bit_nc": 134, "k3v4_nc": 118, "3bit_nc": 102}
LLAMA = model_spec(LLAMA_8B)


@pytest.mark.parametrize("profile", ["h100", "max-1550"])
@pytest.mark.parametrize("preset", SLOTS)
def test_four_layers_stay_uncompressed_and_the_rest_take_their_slots(preset, profile):
    plan = plan_on(profile, LLAMA, kv_cache_dtype=f"turboquant_{preset}")
    assert plan.attention_backend == "turboquant"
    slots = [spec.bytes_per_token // 8 for spec in plan.cache_specs]
    assert slots == [512] * 2 + [SLOTS[preset]] * 28 + [512] * 2
    assert plan.as_json()["kv_bytes_per_token"] == 8 * sum(slots)


@pytest.mark.parametrize("profile", PROFILES)
def test_every_device_serves_it_with_no_fallback(profile):
    plan = plan_on(profile, kv_cache_dtype="turboquant_3bit_nc")
    assert plan.attention_backend == "turboquant"
    assert not [note for note in plan.notes if "lacks" in note]


@pytest.mark.parametrize(
    ("profile", "dtype", "expected"),
    [("t4", "auto", DType.FLOAT16), ("h100", "float32", DType.FLOAT32)],
)
def test_the_outer_layers_take_the_dtype_that_the_model_runs_in(profile, dtype, expected):
    plan = plan_on(profile, dtype=dtype, kv_cache_dtype="turboquant_4bit_nc")
    outer = (*plan.cache_specs[:2], *plan.cache_specs[-2:])
    assert {plane.dtype for spec in outer for plane in spec.planes} == {expected}


@pytest.mark.parametrize("layers", [1, 4])
def test_a_model_with_no_inner_layer_is_told_that_it_saves_nothing(layers):
    model = model_spec(num_hidden_layers=layers)
    plan = plan_on("h100", model, kv_cache_dtype="turboquant_4bit_nc")
    assert plan.kv_bytes_per_token == plan_on("h100", model).kv_bytes_per_token
    assert any("saves nothing" in note for note in plan.notes)


@pytest.mark.parametrize(("size", "cause"), [(100, "multiple of 8"), (512, "head size 512")])
def test_a_head_size_that_it_lacks_is_refused_with_a_cure(size, cause):
    model = model_spec(head_dim=size)
    message = refusal("h100", model, kv_cache_dtype="turboquant_4bit_nc")
    assert cause in message
    assert plan_on("h100", model, **suggestions(message)[0]).kv_tokens
