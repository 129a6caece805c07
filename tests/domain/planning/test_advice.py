"""What is offered for a model that does not fit, or does not run."""

import functools
import json
import re

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hexinfer import EngineOptions, HexinferError
from hexinfer.domain import make_plan
from hexinfer.domain.planning.advice import plan_or_advise
from hexinfer.domain.planning.decode_speed import decode_limit
from hexinfer.domain.units import GIB
from hexinfer.wiring import plan_model
from support.planning import LLAMA_3B, LLAMA_8B, PROFILES, model_spec, plan_on, refusal, suggestions

LARGE, MEDIUM = model_spec(LLAMA_8B), model_spec(LLAMA_3B)


def advice(profile, model, facts=None, **options):
    """The refusal, and the options and context of each of its rows. Nothing if it fits."""
    platform, device = PROFILES[profile]
    planner = functools.partial(make_plan, model, platform, attrs.evolve(device, **facts or {}))
    try:
        plan_or_advise(planner, EngineOptions(**options))
    except HexinferError as error:
        rows = re.findall(r"^  (.*?)  +context ([\d,]+)  ", str(error), re.M)
        return str(error), [(as_options(flags), int(n.replace(",", ""))) for flags, n in rows]
    return "", []


def as_options(flags):
    dropped = [name.replace("-", "_") for name in re.findall(r"without --(\S+)", flags)]
    return dict.fromkeys(dropped) or suggestions(f"Run with {flags}")[0]


def test_a_model_too_large_for_a_gpu_is_offered_more_ranks_and_each_quantisation():
    message, rows = advice("t4", LARGE)
    assert [options for options, _ in rows] == [
        {"tensor_parallel_size": 2},
        {"quantization": "w8a8"},
        {"quantization": "w4a8"},
    ]
    # 7.5 billion int8 weights are read for each token.
    assert re.search(r"w8a8 .* up to 4[0-3] tokens/s", message) and "at 320 GB/s" in message


def test_a_context_too_long_is_offered_a_shorter_one_and_a_smaller_kv_dtype():
    _, rows = advice("l4", LARGE, max_model_len=50_000)
    assert rows[0][0] == {"max_model_len": rows[0][1]}
    assert ({"kv_cache_dtype": "fp8"}, 50_000) in rows


def test_a_cpu_is_offered_no_more_ranks_and_nothing_where_nothing_fits():
    assert [options for options, _ in advice("spacemit-k1", LARGE)[1]] == [{"quantization": "w4a8"}]
    message, rows = advice("spacemit-k1", attrs.evolve(LARGE, linears=LARGE.linears * 2))
    assert "use a smaller" in message and not rows


def test_a_busy_cpu_is_not_told_to_take_more_cache_than_is_free():
    facts = {"total_memory": 32 * GIB, "free_memory": 9 * GIB}
    message = refusal("spacemit-k1", MEDIUM, facts=facts, max_model_len=131_072)
    assert "--max-model-len" in message and "--kv-cache-memory-bytes" not in message


@settings(max_examples=10)
@given(
    st.sampled_from(["t4", "l4", "arc-b580", "spacemit-k1"]),
    st.integers(3, 8),
    st.sampled_from(
        [{}, {"max_model_len": 100_000}, {"dtype": "float32"}, {"kv_cache_memory_bytes": "1TiB"}]
    ),
)
def test_each_offer_fits_what_is_free_with_the_context_that_it_states(profile, free, given_options):
    facts = {"free_memory": free * GIB}
    for options, context in advice(profile, MEDIUM, facts, **given_options)[1]:
        plan = plan_on(profile, MEDIUM, facts=facts, **given_options | options)
        assert plan.max_model_len == context
        assert plan.memory.footprint.total + context * plan.kv_bytes_per_token <= free * GIB


def test_the_decode_limit_is_the_bandwidth_over_the_weights_that_a_token_reads():
    read = 2 * (8_030_261_248 - 128_256 * 4096)  # one row of the embedding table is nothing
    assert decode_limit(plan_on("h200", LARGE)) == pytest.approx(4.8e12 / read, rel=1e-3)


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"model_type": "phi"}, "phi3, of the same line"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "its language model"),
        ({"model_type": "dbrx", "num_experts": 16}, "qwen3_moe, another mixture"),
        ({"model_type": "gpt2"}, "llama"),
        (LLAMA_3B | {"quantization_config": {"quant_method": "bitsandbytes"}}, ".*AWQ.*w4a8"),
        (LLAMA_3B | {"quantization_config": {"quant_method": "hqq", "bits": 8}}, ".*Q8_0.*w8a8"),
        (LLAMA_3B | {"quantization_config": {"quant_method": "fbgemm_fp8"}}, ".*ion fp8"),
    ],
)
def test_a_refused_architecture_or_format_names_the_nearest_that_runs(config, nearest, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(HexinferError, match=f"The nearest that runs is {nearest}"):
        plan_model(tmp_path, profile="h100")
