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
PROMPT, NEW_TOKENS, BATCH, PREFILL = 128, 128, 64, 512

Generate = Callable[[list[list[int]], int], object]


def seconds(generate: Generate, sequences: int, length: int, new_tokens: int) -> float:
    # Every prompt differs, so the prefix cache never helps.
    prompts = [random.choices(range(128_000), k=length) for _ in range(sequences)]
    start = time.perf_counter()
    generate(prompts, new_tokens)
    return time.perf_counter() - start


def rates(generate: Generate) -> list[float]:
    """Tokens a second: decode at batch 1 and at 64, with the prompts' time taken off; prefill."""

    def decode(batch: int) -> float:
        whole = seconds(generate, batch, PROMPT, 1 + NEW_TOKENS)
        return batch * NEW_TOKENS / (whole - seconds(generate, batch, PROMPT, 1))

    return [decode(1), decode(BATCH), BATCH * PREFILL / seconds(generate, BATCH, PREFILL, 1)]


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
    from hexinfer.cli.measure import decode_bytes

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
    read, limit = medians["hexinfer"][0] * decode_bytes(llm.plan), bandwidth()
    print(f"batch 1 reads {read / 1e12:.2f} of {limit / 1e12:.2f} TB/s: {read / limit:.0%}")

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
