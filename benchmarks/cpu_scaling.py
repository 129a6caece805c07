"""Decoding a model of Llama-3.2-1B's shape on more and more threads, beside the memory bandwidth.

    python benchmarks/cpu_scaling.py [--threads 1 2 4 8 16] [--linear-backend onednn]

The weights are random, so it needs no network. The bandwidth is that of the better of two
readers on the same threads: torch's sum over 2 GiB, and our own one-row product over 1 GiB.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch

from hexinfer import LLM
from hexinfer.adapters.host import host_facts
from hexinfer.cli.measure import Workload, decode_bytes, measure_limits, measure_rates

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}


def summing_rate(threads: int) -> float:
    torch.set_num_threads(threads)
    values, times = torch.ones(1 << 29), []
    for _ in range(5):
        start = time.perf_counter()
        values.sum()
        times.append(time.perf_counter() - start)
    return values.nbytes / statistics.median(times)


def main() -> None:
    cores = host_facts().cores
    parser = argparse.ArgumentParser(description=__doc__)
    doubling = [1 << power for power in range(cores.bit_length())]
    parser.add_argument("--threads", type=int, nargs="+", default=doubling)
    parser.add_argument("--linear-backend", default="auto")
    arguments = parser.parse_args()
    options = {"load_format": "dummy", "quantization": "w8a8", "device": "cpu"}
    print("| threads | memory, GB/s | decode, tokens/s | its share | 16 sequences | prefill |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG))
        for threads in arguments.threads:
            backend = arguments.linear_backend
            with LLM(folder, threads=threads, linear_backend=backend, **options) as llm:
                rates = measure_rates(llm, Workload(512, 32, 16), repeats=3)
            bandwidth = max(measure_limits(llm.plan).read_bytes, summing_rate(threads))
            share = rates.decode * decode_bytes(llm.plan) / bandwidth
            print(
                f"| {threads} | {bandwidth / 1e9:.1f} | {rates.decode:.1f} | {share:.0%} "
                f"| {rates.batch_decode:.0f} | {rates.prefill:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
