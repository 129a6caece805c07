import math

import numpy as np
import pytest
import torch

from hexinfer import EngineOptions, HexinferError, RequestError, SamplingParams


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[
            (name, bad)
            for name in (
                "temperature",
                "top_p",
                "min_p",
                "presence_penalty",
                "frequency_penalty",
                "repetition_penalty",
            )
            for bad in (math.nan, math.inf, -3, "1", None, 10**400)
        ],
        ("top_p", -0.01),
        ("top_p", 1.01),
        ("repetition_penalty", 0),
        ("top_k", -2),
        ("top_k", 1.5),
        ("n", 0),
        ("n", True),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("logprobs", 21),
        ("prompt_logprobs", -1),
        ("seed", 2**64),
        ("stop", ""),
        ("stop", [1]),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", 2),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {"a": 1}),
        ("ignore_eos", "no"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_sampling_value_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name):
        SamplingParams(**{name: value})


def test_sampling_settings_take_numpy_numbers_and_keep_their_own_copies():
    stops = ["a"]
    params = SamplingParams(temperature=np.float32(0.5), max_tokens=np.int64(3), stop=stops)
    stops.append("b")
    assert (params.temperature, params.max_tokens, params.stop) == (0.5, 3, ("a",))


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("dtype", torch.bfloat16, "bfloat16"),
        ("dtype", "half", "float16"),
        ("quantization", "W8A8", "w8a8"),
        ("kv_cache_dtype", "fp8", "fp8_e4m3"),
        ("kv_cache_layout", "hnd", "HND"),
        ("kv_cache_memory_bytes", "1.5GiB", 3 << 29),
        ("kv_cache_memory_bytes", "2G", 2 << 30),
        ("kv_cache_memory_bytes", "2 MB", 2_000_000),
        ("block_size", None, 16),
    ],
)
def test_an_option_is_read_as_people_type_it(name, typed, meant):
    assert getattr(EngineOptions(**{name: typed}), name) == meant


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "int4"),
        ("quantization", "bitsandbytes"),
        ("block_size", 0),
        ("threads", -1),
        ("gpu_memory_utilization", 90),
        ("kv_cache_memory_bytes", "lots"),
        ("tensor_parallel_size", 0),
        ("enforce_eager", "yes"),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(HexinferError, match=name):
        EngineOptions(**{name: value})


def test_a_misspelt_option_gets_the_right_spelling():
    with pytest.raises(HexinferError, match="Did you mean max_model_len"):
        EngineOptions.from_keywords({"max_model_length": 8})
