"""Llama-3.1-8B's shape with random weights, through `LLM`, beside transformers' `generate`.

    python benchmarks/cuda_model.py [--quantization w8a8] [--no-peer] [--full]

Run it twice: the first run compiles the kernels. `--full` ends by filling the whole cache with a
full batch of full-length sequences, at the default utilisation.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hexinfer.domain import Plan

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
    "rms_norm_eps": 1e-5,
}
PROMPT, NEW_TOKENS, BATCH, PREFILL, DEEP = 128, 128, 64, 512, 1024

Generate = Callable[[list[list[int]], int], object]


def new_prompts(sequences: int, length: int) -> list[list[int]]:
    """Every prompt differs, so the prefix cache never helps."""
    return [random.choices(range(100_000), k=length) for _ in range(sequences)]


def timed(generate: Generate, prompts: list[list[int]], new_tokens: int) -> float:
    start = time.perf_counter()
    generate(prompts, new_tokens)
    return time.perf_counter() - start


def seconds(generate: Generate, sequences: int, length: int, new_tokens: int) -> float:
    return timed(generate, new_prompts(sequences, length), new_tokens)


def rates(generate: Generate) -> list[float]:
    """Tokens a second: decode at batch 1 and at 64, with the prompts' time taken off; prefill."""

    def decode(batch: int) -> float:
        whole = seconds(generate, batch, PROMPT, 1 + NEW_TOKENS)
        return batch * NEW_TOKENS / (whole - seconds(generate, batch, PROMPT, 1))

    return [decode(1), decode(BATCH), BATCH * PREFILL / seconds(generate, BATCH, PREFILL, 1)]


def deep_rate(generate: Generate) -> float:
    """Decode at a mean depth of DEEP. The first call leaves the prompts in the prefix cache."""
    prompts = new_prompts(BATCH, DEEP - NEW_TOKENS // 2)
    _, first, whole = (timed(generate, prompts, count) for count in (1, 1, 1 + NEW_TOKENS))
    return BATCH * NEW_TOKENS / (whole - first)


def prefill_operations(plan: "Plan") -> float:
    """For each token. Attention counts only the keys up to it, and the head only the last one."""
    model = plan.model
    weights = sum(layer.inputs * layer.outputs for layer in model.linears)
    attention = sum(layer.heads * layer.head_size * (PREFILL + 1) for layer in model.attention)
    return 2 * (weights + attention + model.head.inputs * model.head.outputs / PREFILL)


def matmul_rate(products: int) -> float:
    """cuBLAS's operations a second in bfloat16, over so many products on end."""
    import torch

    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    a @ b.T
    start.record()
    for _ in range(products):
        a @ b.T
    end.record()
    end.synchronize()
    return 1000 * products * 2 * 8192**3 / start.elapsed_time(end)


def show_shares(plan: "Plan", ours: Generate, one: float, prefill: float) -> None:
    from hexinfer.domain.planning.decode_speed import decode_bytes

    deep, limit = statistics.median(deep_rate(ours) for _ in range(3)), bandwidth()
    print(f"batch {BATCH}, {DEEP} tokens deep: {deep:.0f} tokens/s")
    step_bytes = decode_bytes(plan) + BATCH * DEEP * plan.kv_bytes_per_token
    for batch, read in ((1, one * decode_bytes(plan)), (BATCH, deep / BATCH * step_bytes)):
        print(
            f"batch {batch} reads {read / 1e12:.2f} of {limit / 1e12:.2f} TB/s: {read / limit:.0%}"
        )
    # The card slows under its power limit, so the long run lasts about as long as the prefill.
    done = prefill * prefill_operations(plan)
    for name, products in (("in a burst", 10), ("sustained", 500)):
        rate = statistics.median(matmul_rate(products) for _ in range(3))
        print(
            f"prefill does {done / 1e12:.0f} of {rate / 1e12:.0f} TFLOP/s {name}: {done / rate:.0%}"
        )


def bandwidth() -> float:
    """Bytes a second: the better of a large sum and a large copy, which counts both ways."""
    import torch
    from triton.testing import do_bench

    source, target = torch.randn(2, 1 << 28, device="cuda")
    read = source.nbytes / do_bench(source.sum, return_mode="median")
    copied = 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median")
    return 1000 * max(read, copied)


def transformers_peer(folder: str) -> Generate:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        config = AutoConfig.from_pretrained(folder)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def generate(prompts: list[list[int]], count: int) -> object:
        ids = torch.tensor(prompts, device="cuda")
        limits = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **limits).cpu()

    return generate


def run(folder: str, arguments: argparse.Namespace) -> None:
    start = time.perf_counter()
    import torch

    from hexinfer import LLM, SamplingParams

    options = {"load_format": "dummy", "quantization": arguments.quantization}
    llm = LLM(folder, **options, gpu_memory_utilization=None if arguments.no_peer else 0.5)
    ready = time.perf_counter() - start
    print(f"{llm.plan.device.name}: ready in {ready:.1f} s, graphs {llm.plan.graphs}")

    def ours(prompts: list[list[int]], count: int) -> object:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        return llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)

    sides = {"hexinfer": ours}
    if not arguments.no_peer:
        sides["transformers"] = transformers_peer(folder)
    turns = [{name: rates(side) for name, side in sides.items()} for _ in range(3)]
    medians = {
        name: [statistics.median(column) for column in zip(*(t[name] for t in turns), strict=True)]
        for name in sides
    }
    for name, (one, many, prefill) in medians.items():
        print(
            f"{name}: batch 1 {one:.1f}, batch {BATCH} {many:.0f}, prefill {prefill:.0f} tokens/s"
        )
    show_shares(llm.plan, ours, medians["hexinfer"][0], medians["hexinfer"][2])

    if arguments.full:
        batch = llm.plan.limits.sequences
        length = llm.plan.kv_tokens // batch // 16 * 16
        for shape in ((batch, length - 64, 64), (1, llm.plan.max_model_len - 8, 8)):
            taken = seconds(ours, *shape)
            free = torch.cuda.mem_get_info()[0] / 2**30
            print(f"{shape[0]} x {sum(shape[1:])} tokens: {taken:.1f} s, {free:.1f} GiB still free")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--full", action="store_true")
    arguments = parser.parse_args()
    arguments.no_peer |= arguments.full
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG))
        run(folder, arguments)


if __name__ == "__main__":
    main()
