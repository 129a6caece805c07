"""Perplexity, and KL divergence from transformers' float32, for each weight and KV format.

PYTHONPATH=tests python benchmarks/accuracy.py [MODEL ...]
"""

import sys

from transformers import AutoTokenizer

from support.accuracy import all_logprobs, divergence, perplexity
from support.models import SMOLLM_135M, SMOLLM_360M, oracle_logprobs
from support.prose import PROSE

KV_DTYPES = ("float32", "float16", "bfloat16", "int8_per_token_head", "fp8_e4m3", "fp8_e5m2")
SETTINGS = [{"kv_cache_dtype": dtype} for dtype in KV_DTYPES] + [{"quantization": "w8a8"}]


def main() -> None:
    for model in sys.argv[1:] or (SMOLLM_135M, SMOLLM_360M):
        ids = AutoTokenizer.from_pretrained(model).encode(PROSE)
        expected = oracle_logprobs(model, ids)
        print(f"\n{model}, {len(ids)} tokens\n\n| setting | perplexity | KL |\n|---|---|---|")
        print(f"| transformers, float32 | {perplexity(expected, ids):.3f} | 0 |")
        for options in SETTINGS:
            found = all_logprobs(model, ids, **options)
            print(
                f"| {options} | {perplexity(found, ids):.3f} | {divergence(expected, found):.2g} |"
            )


if __name__ == "__main__":
    main()
