"""What holds for any model, device and flags."""

from hypothesis import given, settings
from hypothesis import strategies as st

from hexinfer.domain import Footprint, HexinferError
from hexinfer.domain.units import GIB
from support.planning import (
    LLAMA_1B,
    LLAMA_3B,
    LLAMA_8B,
    PROFILES,
    model_spec,
    plan_on,
    suggestions,
    windowed,
)

TERMS = ("weights", "activations", "overhead", "graphs", "kv_cache")


def optional(strategy):
    return st.none() | strategy


# A few layers keep planning quick, and the devices below are smaller to match.
MODELS = st.sampled_from(
    [model_spec(config, num_hidden_layers=6) for config in (LLAMA_1B, LLAMA_3B, LLAMA_8B)]
    + [windowed(6)]
)
SIZES = st.integers(1, 12 << 10).map(lambda mebibytes: mebibytes << 20)
FACTS = st.fixed_dictionaries({"total_memory": SIZES, "free_memory": optional(st.just(0) | SIZES)})
CHANGES = st.integers(-20 * GIB, 2 * GIB)
MEASURED = optional(st.builds(Footprint, weights=CHANGES, activations=CHANGES, graphs=CHANGES))
MEMORY_FLAGS = st.fixed_dictionaries(
    {
        "block_size": st.sampled_from([1, 16, 48, 4096]),
        "max_model_len": optional(st.integers(2, 131_072)),
        "max_num_seqs": optional(st.integers(1, 300)),
        "gpu_memory_utilization": optional(st.floats(0.01, 1)),
        "kv_cache_memory_bytes": optional(st.integers(1, 10_000) | SIZES),
        "kv_cache_dtype": st.sampled_from(["auto", "float32", "int8_per_token_head"]),
        "enforce_eager": st.booleans(),
    }
)
PROFILE_NAMES = st.sampled_from(["t4", "h100", "arc-b580", "spacemit-k1"])


@settings(max_examples=300)
@given(PROFILE_NAMES, MODELS, FACTS, MEASURED, MEMORY_FLAGS)
def test_no_term_is_negative_and_the_terms_stay_within_the_request(
    profile, model, facts, measured, flags
):
    try:
        plan = plan_on(profile, model, facts=facts, measured=measured, **flags)
    except HexinferError:
        return
    memory = plan.as_json()["memory"]
    assert min(memory.values()) >= 0
    assert sum(memory[term] for term in TERMS) <= memory["requested"] <= memory["total"]
    assert 1 <= plan.full_sequences <= plan.limits.sequences
    assert plan.max_model_len == (flags["max_model_len"] or plan.max_model_len) >= 2


@settings(max_examples=300)
@given(PROFILE_NAMES, MODELS, FACTS, MEMORY_FLAGS)
def test_each_flag_that_a_memory_refusal_suggests_is_accepted(profile, model, facts, flags):
    try:
        plan_on(profile, model, facts=facts, **flags)
    except HexinferError as error:
        cures = suggestions(str(error))
        assert cures or "use a smaller" in str(error)
        for cure in cures:
            plan_on(profile, model, facts=facts, **flags | cure)


@given(
    st.sampled_from(sorted(PROFILES)),
    st.sampled_from(["auto", "float32", "float16", "bfloat16"]),
    st.sampled_from(["auto", "bfloat16", "fp8", "fp8_e5m2", "turboquant_3bit_nc"]),
    optional(st.integers(2, 200_000)),
)
def test_several_faults_are_cured_one_by_one(profile, dtype, kv_dtype, length):
    flags = {"dtype": dtype, "kv_cache_dtype": kv_dtype, "max_model_len": length}
    # One round each for the dtype, the KV dtype, the model's positions and the memory.
    for _ in range(4):
        try:
            plan_on(profile, **flags)
        except HexinferError as error:
            flags |= suggestions(str(error))[0]
    plan_on(profile, **flags)
