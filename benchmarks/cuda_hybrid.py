"""Qwen3.5-9B's shape with random weights, through `LLM`, and where its time goes.

    python benchmarks/cuda_hybrid.py
    PYTHONPATH=tests python benchmarks/cuda_hybrid.py --sweep

It fails if one sequence decodes at less than 80% of the memory limit, or if the recurrent layers'
own kernels take a quarter of a long prefill. `--sweep` times those kernels alone, with other tiles.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs
import torch
from cuda_attention import LAYERS, replay_seconds
from cuda_model import NEW_TOKENS, PROMPT, bandwidth, seconds
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from hexinfer import LLM, SamplingParams
from hexinfer.adapters.shared.triton.recurrent.tuning import ChunkTiles, ConvTiles, StepTiles
from hexinfer.domain.planning.decode_speed import decode_bytes

CONFIG = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-6,
}
LONG = 8192
RECURRENT = (
    "conv_steps",
    "conv_tiles",
    "scan_steps",
    "prepare_chunks",
    "scan_chunks",
    "gated_norm",
)

CONVS = [
    ConvTiles(*t) for t in ((64, 8, 256, 4), (64, 16, 256, 4), (32, 4, 512, 4), (128, 16, 256, 8))
]
STEPS = [StepTiles(*t) for t in ((32, 4), (16, 4), (16, 2), (8, 1), (32, 8))]
CHUNKS = [
    ChunkTiles(*t)
    for t in ((32, 32, 4, 3), (32, 16, 4, 3), (32, 16, 2, 3), (32, 32, 2, 3), (64, 16, 2, 2))
]


def kernel_seconds(work: Callable[[], object]) -> Counter[str]:
    """A kernel that starts early is charged only from the end of the one before it."""
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        work()
        torch.cuda.synchronize()
    kernels = [event for event in recorded.events() if event.device_type == DeviceType.CUDA]
    taken, done = Counter[str](), 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.end):
        taken[kernel.name] += (kernel.time_range.end - max(kernel.time_range.start, done)) / 1e6
        done = kernel.time_range.end
    return taken


def recurrent_share(title: str, work: Callable[[], object]) -> float:
    """Of the time in which the device is busy. It prints a table."""
    taken = kernel_seconds(work)
    if not (total := taken.total()):
        sys.exit("The profiler saw no kernel. `--sweep` times the recurrent ones without it.")
    share = sum(taken[name] for name in RECURRENT) / total
    print(f"{title}: {total * 1e3:.1f} ms of kernels, {share:.1%} in the recurrent layers' own")
    for name, spent in taken.most_common():
        if name in RECURRENT or spent > total / 200:
            print(f"  {spent * 1e3:8.2f} ms {spent / total:6.1%}  {name[:70]}")
    return share


def measure(folder: str) -> bool:
    """Whether both targets are met."""
    limit = bandwidth()
    limits = {"max_model_len": LONG + 16, "max_num_batched_tokens": LONG, "max_num_seqs": 8}
    llm = LLM(folder, load_format="dummy", kv_cache_memory_bytes=8 << 30, **limits)

    def generate(prompts: list[list[int]], count: int) -> object:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        return llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)

    def median(length: int, new_tokens: int) -> float:
        return statistics.median(seconds(generate, 1, length, new_tokens) for _ in range(3))

    rate = NEW_TOKENS / (median(PROMPT, 1 + NEW_TOKENS) - median(PROMPT, 1))
    read = rate * decode_bytes(llm.plan)
    print(f"{llm.plan.device.name}, graphs {llm.plan.graphs}")
    print(f"decode: {rate:.1f} tokens/s, {read / limit:.0%} of {limit / 1e12:.2f} TB/s")
    print(f"prefill: {LONG / median(LONG, 1):.0f} tokens/s")
    share = recurrent_share(f"a prompt of {LONG}", lambda: seconds(generate, 1, LONG, 1))
    recurrent_share("20 decode steps", lambda: seconds(generate, 1, 1, 20))
    return read / limit >= 0.8 and share < 0.25


def sweep() -> None:
    """The first of each kind is the one to agree with. The tiles are in `RecurrentTuning`."""
    from hexinfer.adapters.shared.triton.runtime import triton_kernels
    from hexinfer.wiring import open_runtime
    from support.recurrent import NEMOTRON_H, QWEN3_5, RecurrentWorkload
    from support.triton_ops import relative_error

    runtime, specs = open_runtime("cuda"), QWEN3_5 | {"mamba_scan": NEMOTRON_H}
    target, prompt = runtime["delta_rule"]._target, [(LONG, range(511, LONG - 1, 512))]
    stepwise = [{"steps": tiles, "chunks": ()} for tiles in STEPS]
    chunked = [{"chunks": (tiles,)} for tiles in CHUNKS]
    cases = {
        "convolution, a prompt": ("causal_conv", prompt, [{"conv": tiles} for tiles in CONVS]),
        "delta rule, a prompt": ("delta_rule", prompt, [stepwise[0], *chunked]),
        "Mamba-2, a prompt": ("mamba_scan", prompt, [stepwise[0], *chunked[:4]]),
        "delta rule, 1 sequence": ("delta_rule", [(1, [])], stepwise),
        "delta rule, 64 sequences": ("delta_rule", [(1, [])] * 64, stepwise),
    }

    def bind(op: str, runs: list[Any], choice: dict[str, Any]) -> RecurrentWorkload:
        recurrent = attrs.evolve(target.tuning.recurrent, **choice)
        tuning = attrs.evolve(target.tuning, recurrent=recurrent)
        ops = triton_kernels(target.device, target.facts, tuning).ops
        return RecurrentWorkload(
            attrs.evolve(runtime, ops=ops), op, specs[op], runs, torch.bfloat16
        )

    with ThreadPoolExecutor(8) as compilers:
        for op, runs, choices in cases.values():
            for choice in choices:
                compilers.submit(bind, op, runs, choice)

    for title, (op, runs, choices) in cases.items():
        print(title)
        first = None
        for choice in choices:
            case = bind(op, runs, choice)
            case.command.run(case.shape)
            first = case.out.double() if first is None else first
            error = relative_error(case.out, first)
            [taken] = replay_seconds(
                [lambda c=case: [c.command.run(c.shape) for _ in range(LAYERS)]], 5
            )
            print(f"  {taken / LAYERS * 1e6:8.1f} us, differs by {error:.0e}: {choice}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sweep", action="store_true", help="time other tiles")
    if parser.parse_args().sweep:
        sweep()
        return
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG))
        sys.exit(0 if measure(folder) else "A target is missed.")


if __name__ == "__main__":
    main()
