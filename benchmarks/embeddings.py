"""Texts a second on a CPU, as a ratio to sentence-transformers, on texts of mixed lengths.

Both get the same texts and threads, tokenising included, and run in turns. sentence-transformers
keeps its defaults: float32, and batches of 32 sorted by length.

Usage: pip install sentence-transformers; python benchmarks/embeddings.py [MODEL]
"""

import argparse
import random
import statistics
import sys
import time
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

from hexinfer import LLM

PROSE = Path(__file__).parents[1] / "tests/data/prose.txt"
TARGETS, LEAST_COSINE = {"float": 1.3, "w8a8": 2.5}, 0.998


def mixed_texts(count):
    """From a query of 4 words to a passage of 200, evenly on a log scale."""
    words, draw = PROSE.read_text().split(), random.Random(0)
    lengths = (round(4 * 50 ** draw.random()) for _ in range(count))
    starts = ((draw.randrange(len(words) - length), length) for length in lengths)
    return [" ".join(words[start : start + length]) for start, length in starts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()
    texts = mixed_texts(flags.texts)
    ours = {
        name: LLM(flags.model, device="cpu", threads=flags.threads, quantization=method)
        for name, method in (("float", None), ("w8a8", "w8a8"))
    }
    plan = ours["float"].plan
    torch.set_num_threads(plan.threads)
    peer = SentenceTransformer(flags.model, device="cpu")

    def embed(llm):
        outputs = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
        return [each.outputs.embedding for each in outputs]

    runs = {"peer": lambda: peer.encode(texts)}
    runs |= {name: lambda llm=llm: embed(llm) for name, llm in ours.items()}
    results = {name: torch.tensor(run()) for name, run in runs.items()}
    seconds = {name: [] for name in runs}
    for _ in range(flags.rounds):
        for name, run in runs.items():
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)

    tokens = sum(min(len(ids), plan.max_model_len) for ids in peer.tokenizer(texts)["input_ids"])
    print(f"{flags.model}: {len(texts)} texts, {tokens:,} tokens, {plan.threads} threads")
    print(f"sentence-transformers: {len(texts) / statistics.median(seconds['peer']):.0f} texts/s")
    met = True
    for name, target in TARGETS.items():
        ratio = statistics.median(
            a / b for a, b in zip(seconds["peer"], seconds[name], strict=True)
        )
        cosines = torch.cosine_similarity(results[name], results["peer"])
        met &= ratio >= target and bool(cosines.min() >= LEAST_COSINE)
        print(
            f"{name}: {len(texts) / statistics.median(seconds[name]):.0f} texts/s, {ratio:.2f}x "
            f"(target {target}x); cosine {cosines.mean():.5f}, at least {cosines.min():.5f}"
        )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
