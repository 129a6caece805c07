import os
import typing

import attrs
import pytest

from hexinfer import EngineKeywords, EngineOptions, HexinferError, SamplingKeywords, SamplingParams
from hexinfer.library.vllm_keywords import REFUSED, IgnoredKeywords, read_options

OPTIONS = attrs.fields_dict(EngineOptions)
IGNORED = IgnoredKeywords.__optional_keys__


def test_every_option_is_a_typed_keyword_and_the_reverse():
    """An option is a field in domain/planning/options.py and a line in library/keywords.py."""
    assert EngineKeywords.__optional_keys__ - IGNORED == OPTIONS.keys()
    assert not OPTIONS.keys() & (IGNORED | REFUSED.keys())


def test_a_keyword_takes_none_and_the_plain_type_that_its_option_holds():
    import torch

    def kinds(hint):
        union = typing.get_origin(hint) in (typing.Union, type(int | str))
        return {*(typing.get_args(hint) if union else [hint])}

    hints = typing.get_type_hints(EngineKeywords, localns={"torch": torch, "os": os})
    for name, option in OPTIONS.items():
        held = kinds(option.type) & {bool, int, float, str}
        assert kinds(hints[name]) >= {*held, type(None)}, name


def test_replace_is_typed_as_the_fields_are():
    fields = {field.name: field.type for field in attrs.fields(SamplingParams)}
    assert typing.get_type_hints(SamplingKeywords) == fields


def test_vllms_harmless_keywords_change_no_option():
    harmless = {"swap_space": 4, "disable_log_stats": True, "tokenizer_mode": "auto"}
    assert read_options(harmless | {"seed": 3, "rope_theta": None}) == EngineOptions(seed=3)


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("rope_theta", 1e6, "hf_overrides"),
        ("generation_config", "vllm", "SamplingParams"),
        ("logprobs_mode", "processed_logits", "model's own"),
        ("data_parallel_size", 2, "hexinfer serve"),
        ("max_model_length", 8, "Did you mean max_model_len"),
    ],
)
def test_a_keyword_that_would_change_the_answer_is_refused_by_name(name, value, cure):
    with pytest.raises(HexinferError, match=f"{name}.*{cure}"):
        read_options({name: value})
