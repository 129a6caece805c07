"""Llama-3.1-8B's shape with random 4-bit and FP8 weights, beside the same in bfloat16.

    python benchmarks/cuda_quantized.py

Each model has a process of its own, so that they load at once. They are then timed in turns,
through `LLM`. It fails if a target is missed.
"""

import functools
import json
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from cuda_model import CONFIG, NEW_TOKENS, PREFILL, PROMPT, Generate, seconds

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
# Each one's `--quantization`, and what its config.json adds.
MODELS = {
    "bfloat16": (None, {}),
    "w4a8": ("w4a8", {}),
    "awq": (None, {"quantization_config": AWQ}),
    "fp8": ("fp8", {}),
}
WORKLOADS = ("decode, batch 1", "decode, batch 16", "decode, batch 64", "prefill, 64 x 512")
TARGETS = {"w4a8": (2.4, 1.8, 0, 0.8), "awq": (2.4, 1.8, 0, 0.8), "fp8": (1.6, 0, 0, 1.4)}


@functools.cache
def load(name: str) -> Generate:
    from hexinfer import LLM, SamplingParams

    quantization, more = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG | more))
        limits = {"max_model_len": 1024, "max_num_seqs": 64, "kv_cache_memory_bytes": 5 << 29}
        llm = LLM(folder, load_format="dummy", quantization=quantization, **limits)

    def generate(prompts: list[list[int]], count: int) -> object:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        return llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)

    return generate


def warm_up(name: str) -> None:
    seconds(load(name), 16, PREFILL, 2)


def rates(name: str) -> list[float]:
    """Tokens a second in each workload. Decode has the prompts' time taken off."""
    generate = load(name)

    def decode(batch: int) -> float:
        whole = seconds(generate, batch, PROMPT, 1 + NEW_TOKENS)
        return batch * NEW_TOKENS / (whole - seconds(generate, batch, PROMPT, 1))

    return [*map(decode, (1, 16, 64)), 64 * PREFILL / seconds(generate, 64, PREFILL, 1)]


def report(turns: dict[str, list[list[float]]]) -> bool:
    """Whether every target is met."""
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)]
        for name, rows in turns.items()
    }
    met = True
    for name, found in medians.items():
        columns = (WORKLOADS, found, medians["bfloat16"], TARGETS.get(name, [0] * len(found)))
        for workload, rate, base, target in zip(*columns, strict=True):
            short = f", short of {target}x" if rate / base < target else ""
            print(f"{name}, {workload}: {rate:.0f} tokens/s, {rate / base:.2f}x{short}")
            met &= not short
    return met


def main() -> None:
    processes = {name: ProcessPoolExecutor(1) for name in MODELS}
    for loading in [process.submit(warm_up, name) for name, process in processes.items()]:
        loading.result()
    turns: dict[str, list[list[float]]] = {name: [] for name in MODELS}
    for _ in range(3):
        for name, process in processes.items():
            turns[name].append(process.submit(rates, name).result())
    sys.exit(not report(turns))


if __name__ == "__main__":
    main()
