"""Decoding with LoRA off, and with adapters on every linear layer, in turns.

python benchmarks/lora.py [--model NAME] [--quantization w8a8] [--device cuda] [--rank 16]
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from hexinfer import LLM, LoRARequest, SamplingParams
from hexinfer.models.lora.adapter import stored_shapes

PROMPT_TOKENS = 16


def random_adapter(folder: Path, llm: LLM, rank: int) -> LoRARequest:
    tensors = {}
    for name, (outputs, inputs) in stored_shapes(llm.plan.whole_model).items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(rank, inputs) / 100
        tensors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(outputs, rank) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return LoRARequest(folder.name, 1, folder)


def decode_rate(llm: LLM, adapters: Sequence[LoRARequest | None], steps: int) -> float:
    """Tokens a second, with a sequence for each of `adapters`."""
    engine, params = llm.engine, SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)
    for first, adapter in enumerate(adapters):
        prompt = {"prompt_token_ids": list(range(first, first + PROMPT_TOKENS))}
        engine.add(engine.prepare(prompt, params, lora_request=adapter))
    times = []
    while engine.unfinished:
        if len(engine.step()) == len(adapters):
            times.append(time.perf_counter())
    return len(adapters) * (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    for name in ("--quantization", "--device", "--load-format"):
        parser.add_argument(name)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    options = vars(parser.parse_args())
    rank, steps, rounds = (options.pop(name) for name in ("rank", "steps", "rounds"))
    options |= {"max_num_seqs": 8, "max_model_len": PROMPT_TOKENS + steps}
    plain, adapted = (LLM(**options, enable_lora=on, max_lora_rank=rank) for on in (False, True))
    print(f"{options['model']} on {plain.plan.device.name}, rank {rank}")
    print("| batch | off, tokens/s | on, tokens/s | cost (range) |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        a, b = (random_adapter(Path(folder, name), adapted, rank) for name in "ab")
        batches = {
            "1, no adapter": [None],
            "1, an adapter": [a],
            "8, one adapter": [a] * 8,
            "8, two adapters and the base": [a, b, None, a, b, None, a, b],
        }
        for name, batch in batches.items():
            _, *pairs = [
                (decode_rate(plain, [None] * len(batch), steps), decode_rate(adapted, batch, steps))
                for _ in range(1 + rounds)
            ]
            costs = [1 - on / off for off, on in pairs]
            rates = " | ".join(f"{statistics.median(x):.1f}" for x in zip(*pairs, strict=True))
            spread = f"{min(costs):.1%} to {max(costs):.1%}"
            print(f"| {name} | {rates} | {statistics.median(costs):.1%} ({spread}) |", flush=True)


if __name__ == "__main__":
    main()
