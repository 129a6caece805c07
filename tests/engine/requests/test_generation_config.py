"""Each key of transformers' `GenerationConfig` is honoured, or refused by name."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from hexinfer import LLM, HexinferError, SamplingParams
from support.models import edit_json, save_byte_tokenizer, save_tiny_model

PROMPT, LENGTH = [40, 41, 42, 40], 24
# They set how transformers computes or what else it returns, or count only beside a refused key.
NO_EFFECT = """
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
    continuous_batching_config prefill_chunk_size low_memory renormalize_logits
    remove_invalid_values output_attentions output_hidden_states output_scores output_logits
    return_dict_in_generate pad_token_id bos_token_id decoder_start_token_id use_mtp
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind
    target_lookbehind assistant_ensemble_weight speculation_type early_stopping length_penalty
    num_beam_groups diversity_penalty transformers_version _from_model_config
""".split()  # noqa: SIM905
# Every request says how many answers it wants, and how long.
THE_REQUESTS = ["max_length", "max_new_tokens", "max_time", "num_return_sequences"]
SUGGESTED = {"temperature": 0.5, "top_k": 7, "top_p": 0.5, "min_p": 0.1}
REFUSED_AS_DEFAULTS = {
    "typical_p": 0.5,
    "epsilon_cutoff": 0.01,
    "eta_cutoff": 0.01,
    "top_h": 0.4,
    "num_beams": 3,
    "penalty_alpha": 0.6,
    "dola_layers": "high",
}
REFUSED = {
    "constraints": [[5]],
    "force_words_ids": [[5]],
    "encoder_no_repeat_ngram_size": 2,
    "encoder_repetition_penalty": 1.5,
    "exponential_decay_length_penalty": [2, 1.5],
    "guidance_scale": 2,
    "is_assistant": True,
    "token_healing": True,
    "watermarking_config": {"bias": 2},
}
# From the tokens of the plain answer: a value that changes it, and other keys that go with it.
HONOURED = {
    "eos_token_id": lambda said: (said[3], {}),
    "repetition_penalty": lambda said: (5.0, {"suppress_tokens": list(range(44, 320))}),
    "suppress_tokens": lambda said: (said[2:5], {}),
    "begin_suppress_tokens": lambda said: (said[:3], {}),
    "bad_words_ids": lambda said: ([[PROMPT[-1], *said[:2]], [said[2]], [257]], {}),
    "sequence_bias": lambda said: ([[said[1:3], -9.0], [[7], 1.5], [[said[1], 7], 30.0]], {}),
    "no_repeat_ngram_size": lambda said: (2, {"suppress_tokens": list(range(6, 320))}),
    "min_length": lambda said: (9, {"eos_token_id": said[1]}),
    "min_new_tokens": lambda said: (5, {"eos_token_id": said[1]}),
    "forced_bos_token_id": lambda said: (9, {"begin_suppress_tokens": list(range(200))}),
    "forced_eos_token_id": lambda said: (257, {}),
}


def oracle(folder, prompt=PROMPT):
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=LENGTH, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


def load(folder, **keys):
    edit_json(folder / "generation_config.json", **keys)
    return LLM(folder, device="cpu", threads=1, kv_cache_memory_bytes="1MiB")


def answer(llm, params, prompt=PROMPT):
    return llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0]


@pytest.fixture(scope="module")
def unpadded(tmp_path_factory):
    """transformers would also sample the ids that the tokenizer lacks."""
    folder = save_tiny_model(tmp_path_factory.mktemp("unpadded"), vocab_size=258)
    save_byte_tokenizer(folder)
    return folder


@pytest.fixture
def model_copy(unpadded, tmp_path):
    return shutil.copytree(unpadded, tmp_path / "model")


@pytest.fixture(scope="module")
def said(unpadded):
    return oracle(unpadded)


def test_every_key_that_transformers_has_is_accounted_for():
    groups = (NO_EFFECT, THE_REQUESTS, SUGGESTED, REFUSED_AS_DEFAULTS, REFUSED, HONOURED)
    known = {"do_sample", "stop_strings"}.union(*groups)
    assert set(GenerationConfig().to_dict()) - known == set()


@pytest.mark.parametrize("key", HONOURED)
def test_a_key_changes_the_answer_as_it_does_in_transformers(model_copy, said, key):
    value, others = HONOURED[key](said)
    prompt = PROMPT[:1] if key == "forced_bos_token_id" else PROMPT
    edit_json(model_copy / "generation_config.json", **others)
    without = oracle(model_copy, prompt)
    with load(model_copy, **{key: value}, do_sample=False) as llm:
        ours = answer(llm, llm.engine.default_params.replace(max_tokens=LENGTH), prompt)
    assert ours.token_ids == oracle(model_copy, prompt) != without
    assert (ours.finish_reason == "length") == (len(ours.token_ids) == LENGTH)


def test_config_json_has_the_rules_where_there_is_no_generation_config(model_copy, said):
    (model_copy / "generation_config.json").unlink()
    edit_json(model_copy / "config.json", suppress_tokens=said[:2])
    with LLM(model_copy, device="cpu", threads=1) as llm:
        ours = answer(llm, SamplingParams(temperature=0, max_tokens=LENGTH))
    assert ours.token_ids == oracle(model_copy) != said


def test_suppressed_tokens_stay_out_whatever_the_sampling_unless_nothing_else_fits(model_copy):
    with load(model_copy, suppress_tokens=list(range(2, 320))) as llm:
        assert set(answer(llm, SamplingParams(temperature=9, seed=0)).token_ids) == {0, 1}
        assert answer(llm, SamplingParams(structured_outputs={"choice": ["ok"]})).text == "ok"


def test_suggestions_become_the_default_settings(model_copy):
    with load(model_copy, do_sample=True, stop_strings=["\n"], **SUGGESTED) as llm:
        assert llm.engine.default_params == SamplingParams(stop="\n", **SUGGESTED)


@pytest.mark.parametrize(("key", "value"), [*REFUSED_AS_DEFAULTS.items(), ("top_p", 3)])
def test_a_suggestion_that_cannot_be_followed_is_refused_until_a_request_replaces_it(
    model_copy, said, key, value
):
    with load(model_copy, **{key: value}) as llm:
        with pytest.raises(HexinferError, match=key):
            answer(llm, None)
        assert answer(llm, SamplingParams(temperature=0, max_tokens=LENGTH)).token_ids == said


@pytest.mark.parametrize(
    ("key", "value"), [*REFUSED.items(), ("bad_words_ids", [[999]]), ("sequence_bias", [1])]
)
def test_a_rule_that_cannot_be_kept_is_refused_at_load(model_copy, key, value):
    with pytest.raises(HexinferError, match=key):
        load(model_copy, **{key: value})


def test_a_file_that_spells_out_transformers_defaults_changes_nothing(model_copy, said):
    defaults = GenerationConfig._get_default_generation_params()
    with load(model_copy, **defaults) as llm:
        assert answer(llm, llm.engine.default_params.replace(max_tokens=LENGTH)).token_ids == said
