"""An adapter that would not give what peft gives is refused, by its name and the cause."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, EngineOptions, LoRARequest, RequestError
from hexinfer.wiring import build_engine
from support.lora import SMALL, answers, save_adapter
from support.models import edit_json

Q = "base_model.model.model.layers.0.self_attn.q_proj"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def pair(module, outputs=96, inputs=96):
    a, b = torch.ones(4, inputs), torch.ones(outputs, 4)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def edit_weights(adapter, change):
    path = adapter.lora_path / WEIGHTS
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path)


def assert_refused(llm, adapter, cause):
    with pytest.raises(RequestError, match=f"adapter {adapter.lora_name} .*{re.escape(cause)}"):
        llm.generate("Hi", lora_request=adapter)


@pytest.fixture
def adapter(tiny_model, tmp_path):
    return save_adapter(tmp_path / "mine", tiny_model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"use_something_new": True}, "use_something_new"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"r": 8}, "a rank of 8"),
        ({"lora_alpha": "big"}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern"),
    ],
    ids=str,
)
def test_settings_that_are_not_applied(llm, adapter, changes, cause):
    edit_json(adapter.lora_path / CONFIG, **changes)
    assert_refused(llm, adapter, cause)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (pair(Q, 128), "of shape [128, 96]"),
        (pair(Q.replace(".0.", ".2.")), "model.layers.2.self_attn.q_proj, which this Llama"),
        (pair("base_model.model.lm_head", 320), "It adapts lm_head"),
        ({f"{Q}.base_layer.bias": torch.ones(96)}, "biases"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4)}, "embeddings"),
        ({f"{Q}.lora_A.weight": torch.full((4, 96), torch.nan)}, "not finite"),
    ],
)
def test_weights_for_another_base_or_for_other_parts(llm, adapter, more, cause):
    edit_weights(adapter, lambda tensors: tensors | more)
    assert_refused(llm, adapter, cause)


def test_a_shallower_base_of_the_same_widths(llm, tiny_model, tmp_path):
    settings = {"target_modules": ["q_proj"], "base_model_name_or_path": "some/one"}
    adapter = save_adapter(tmp_path / "a", tiny_model, only="0.self_attn.q", **settings)
    assert_refused(llm, adapter, "Use it with its own base model, some/one.")
    edit_json(adapter.lora_path / CONFIG, layers_to_transform=0)
    assert answers(llm, "Hi", adapter) != answers(llm, "Hi", None)


def test_files_that_are_missing_damaged_or_pickled(llm, adapter):
    folder = adapter.lora_path
    assert_refused(llm, LoRARequest("a", 1, folder / "gone"), "There is no folder")
    assert_refused(llm, LoRARequest("a", 1, folder / CONFIG), "Give the folder")
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    assert_refused(llm, adapter, "truncated or damaged")
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert_refused(llm, adapter, "is a pickle")


def test_a_config_as_editors_save_it_gives_the_same(llm, adapter):
    expected, path = answers(llm, "Hi", adapter), adapter.lora_path / CONFIG
    text = json.dumps(json.loads(path.read_text()) | {"rank_pattern": None}, indent=2)
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert answers(llm, "Hi", adapter) == expected


def test_a_rank_that_is_too_high_is_refused_before_the_weights_are_read(model_copy, tmp_path):
    adapter = save_adapter(tmp_path / "wide", model_copy, rank=17)
    (model_copy / "model.safetensors").write_bytes(b"")
    with pytest.raises(RequestError, match="--max-lora-rank 17"):
        build_engine(model_copy, EngineOptions(enable_lora=True), loras=[adapter])


def test_wrong_calls_say_what_to_write(llm, tiny_model, adapter):
    with pytest.raises(RequestError, match="must be a LoRARequest"):
        llm.generate("Hi", lora_request="folder")
    with pytest.raises(RequestError, match="2 prompts and 1 LoRARequests"):
        llm.generate(["a", "b"], lora_request=[adapter])
    with pytest.raises(RequestError, match=re.escape("LoRARequest(name, 1, path)")):
        LoRARequest("name", "folder")
    with LLM(tiny_model, **SMALL) as plain, pytest.raises(RequestError, match="--enable-lora"):
        plain.generate("Hi", lora_request=adapter)
