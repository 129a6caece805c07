"""peft makes, saves and runs the adapters."""

import functools
import re

import pytest
import torch

from hexinfer import LLM, LoRARequest
from support.families import SETTINGS, contract
from support.lora import GREEDY, SMALL, worst_error
from support.models import SMOLLM_135M, random_prompt

PATTERNS = {
    "target_modules": ["q_proj", "v_proj", "o_proj", "up_proj"],
    "r": 6,
    "lora_alpha": 5,
    "use_rslora": True,
    "rank_pattern": {"v_proj": 3, r"layers\.1\..*up_proj": 11},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 14, "o_proj": 2},
}
# The last is one that peft refuses.
NOT_ADAPTED = re.compile(
    r"lm_head|kv_b_|vis[iu]|projector|connector|router|\.gate$|shared_expert[._]|mixer\.out_proj"
)
# Stacked layers, GELU with K as V, partial rotation, latent attention, and interleaved stacks.
BRIEFLY = ("phi3", "gemma4", "deepseek_v3", "qwen3_next")


def worst_of_mixed_batch(base, model, folder, configs, prompts, spread):
    """`base` is transformers' model of the checkpoint `model`. The last prompt has no adapter."""
    import peft

    torch.manual_seed(0)
    first, *others = configs
    oracle = peft.get_peft_model(base, peft.LoraConfig(**configs[first]), first).eval()
    for name in others:
        oracle.add_adapter(name, peft.LoraConfig(**configs[name]))
    for name, parameter in oracle.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, spread)
    oracle.save_pretrained(folder, save_embedding_layers=False)

    @torch.no_grad()
    def logprobs(name, tokens):
        output = oracle(input_ids=torch.tensor([tokens]), adapter_names=[name], use_cache=False)
        return output.logits[0].log_softmax(-1)

    requests = [*(LoRARequest(name, 1, folder / name) for name in configs), None]
    with LLM(model, enable_lora=True, device="cpu", dtype="float32", **SMALL) as llm:
        results = llm.generate(prompts, GREEDY, lora_request=requests)
    oracles = [functools.partial(logprobs, name) for name in (*configs, "__base__")]
    assert all(worst_error(each, oracles[-1]) > 0.02 for each in results[:-1])
    return max(map(worst_error, results, oracles))


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_adapters_and_the_base_in_one_batch(tiny_model, tmp_path, real):
    from transformers import AutoModelForCausalLM

    model = SMOLLM_135M if real else tiny_model
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    configs = {"all": {"target_modules": "all-linear", "r": 16, "lora_alpha": 32}, "some": PATTERNS}
    prompts = ["The capital of France is", "The capital of France is also", "Once upon a time"]
    assert worst_of_mixed_batch(base, model, tmp_path, configs, prompts, 0.02) < 1e-3


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in BRIEFLY)) for name in SETTINGS],
)
def test_each_familys_linear_layers(tmp_path, family):
    model = contract(family).tiny_model(tmp_path)
    base, folder = model._model, model.save(tmp_path)
    linears = (name for name, each in base.named_modules() if isinstance(each, torch.nn.Linear))
    targets = [name for name in linears if not NOT_ADAPTED.search(name)]
    configs, prompts = {"all": {"target_modules": targets, "r": 3}}, [random_prompt(12)] * 2
    assert worst_of_mixed_batch(base, folder, tmp_path, configs, prompts, 0.1) < 1e-3
