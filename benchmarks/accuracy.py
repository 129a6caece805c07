"""Perplexity, and KL divergence from transformers' float32, for each weight and KV format.

    PYTHONPATH=tests python benchmarks/accuracy.py [MODEL ...] [--only turboquant] [--threads N]
    PYTHONPATH=tests python benchmarks/accuracy.py MODEL --only w4a8 --files A.gguf B.gguf

Each of the model's GGUF files is also run by transformers, which decodes it to float32.
"""

import argparse
from pathlib import Path

from torch import Tensor
from transformers import AutoTokenizer

from hexinfer.domain import KVDType
from support.accuracy import all_logprobs, divergence, perplexity
from support.models import SMOLLM_135M, SMOLLM_360M, oracle_logprobs
from support.prose import PROSE

SETTINGS = [{"kv_cache_dtype": dtype.value} for dtype in KVDType] + [
    {"quantization": name} for name in ("w8a8", "fp8", "w4a8")
]


def report(model: str, settings: list[dict[str, str]], files: list[Path], threads: int) -> None:
    ids = AutoTokenizer.from_pretrained(model).encode(PROSE)
    expected = oracle_logprobs(model, ids)

    def row(label: object, found: Tensor) -> None:
        figures = f"{perplexity(found, ids):.3f} | {divergence(expected, found):.3g}"
        print(f"| {label} | {figures} |", flush=True)

    print(f"\n{model}, {len(ids)} tokens\n\n| setting | perplexity | KL |\n|---|---|---|")
    row("transformers, float32", expected)
    for options in settings:
        row(options, all_logprobs(model, ids, threads=threads, **options))
    for file in files:
        row(file.name, all_logprobs(file, ids, threads=threads))
        row(f"{file.name}, in transformers", oracle_logprobs(file.parent, ids, gguf_file=file.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMOLLM_135M, SMOLLM_360M])
    parser.add_argument("--only", nargs="+", default=[""], help="The starts of settings' values.")
    parser.add_argument("--files", nargs="+", type=Path, default=[])
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    starts = tuple(given.only)
    settings = [each for each in SETTINGS if any(v.startswith(starts) for v in each.values())]
    for model in given.models:
        report(model, settings, given.files, given.threads)


if __name__ == "__main__":
    main()
