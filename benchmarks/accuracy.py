"""Perplexity, and KL divergence from transformers' float32, for each weight and KV format.

PYTHONPATH=tests python benchmarks/accuracy.py [MODEL ...] [--only turboquant] [--threads N]
"""

import argparse

from transformers import AutoTokenizer

from hexinfer.domain import KVDType
from support.accuracy import all_logprobs, divergence, perplexity
from support.models import SMOLLM_135M, SMOLLM_360M, oracle_logprobs
from support.prose import PROSE

SETTINGS = [{"kv_cache_dtype": dtype.value} for dtype in KVDType] + [{"quantization": "w8a8"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMOLLM_135M, SMOLLM_360M])
    parser.add_argument("--only", default="", help="The settings whose value starts with this.")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    settings = [each for each in SETTINGS if any(v.startswith(given.only) for v in each.values())]
    for model in given.models:
        ids = AutoTokenizer.from_pretrained(model).encode(PROSE)
        expected = oracle_logprobs(model, ids)
        print(f"\n{model}, {len(ids)} tokens\n\n| setting | perplexity | KL |\n|---|---|---|")
        print(f"| transformers, float32 | {perplexity(expected, ids):.3f} | 0 |")
        for options in settings:
            found = all_logprobs(model, ids, threads=given.threads, **options)
            print(
                f"| {options} | {perplexity(found, ids):.3f} | {divergence(expected, found):.2g} |"
            )


if __name__ == "__main__":
    main()
