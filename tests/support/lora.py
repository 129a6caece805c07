"""LoRA adapters with random weights, and merging one into its base with no help from peft."""

import functools
import itertools
import json
import shutil
import zlib

import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, LoRARequest, SamplingParams
from support.models import oracle_logprobs

GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=3)
SMALL = {"threads": 1, "max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 64}


def save_adapter(folder, model, rank=4, seed=0, only="_proj", **config):
    """For the layers of the checkpoint in `model` whose names have `only`. Its scale is 2."""
    folder.mkdir(exist_ok=True)
    tensors = {}
    for name, weight in load_file(model / "model.safetensors").items():
        if only in name and name.endswith(".weight") and weight.dim() == 2:
            random = torch.Generator().manual_seed(seed + zlib.crc32(name.encode()))
            prefix, (outputs, inputs) = f"base_model.model.{name[:-7]}", weight.shape
            for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                tensors[f"{prefix}.lora_{half}.weight"] = torch.randn(shape, generator=random) / 9
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank} | config
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return LoRARequest(folder.name, 1, folder)


def save_merged(folder, model, adapter):
    """`adapter` is one that `save_adapter` made."""
    shutil.copytree(model, folder)
    weights = load_file(model / "model.safetensors")
    factors = load_file(adapter.lora_path / "adapter_model.safetensors")
    for name, weight in weights.items():
        prefix = f"base_model.model.{name.removesuffix('.weight')}"
        if f"{prefix}.lora_A.weight" in factors:
            weight += 2 * factors[f"{prefix}.lora_B.weight"] @ factors[f"{prefix}.lora_A.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def worst_error(result, logprobs):
    """Of an answer's log-probabilities, beside what `logprobs(tokens)` has after each token."""
    answer, prompt = result.outputs[0], result.prompt_token_ids
    expected = logprobs([*prompt, *answer.token_ids])[len(prompt) - 1 :]
    return max(
        abs(each.logprob - float(row[token]))
        for step, row in zip(answer.logprobs, expected, strict=False)
        for token, each in step.items()
    )


def answers(llm, prompts, adapters, params=GREEDY):
    results = llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    return [(each.outputs[0].token_ids, each.outputs[0].logprobs) for each in results]


def check_mixed_batch(model, folder, prompts, **options):
    """Three adapters and the base take turns in two slots, and each gives its merged model's."""
    shapes = [(16, "_proj"), (3, "attn.q"), (21, "mlp")]
    adapters = [save_adapter(folder / f"r{rank}", model, rank, rank, only) for rank, only in shapes]
    merged = [save_merged(folder / f"m{each.lora_name}", model, each) for each in adapters]
    oracles = dict(zip([*adapters, None], [*merged, model], strict=True))
    chosen = list(itertools.islice(itertools.cycle(oracles), len(prompts)))
    with LLM(model, enable_lora=True, max_loras=2, max_lora_rank=21, **options) as llm:
        results = llm.generate(prompts, GREEDY, lora_request=chosen, use_tqdm=False)
        plan = llm.plan
    for result, adapter in zip(results, chosen, strict=True):
        assert worst_error(result, functools.partial(oracle_logprobs, oracles[adapter])) < 1e-3
    return plan
