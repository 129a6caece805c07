"""Decoding with prompt lookup and without it, in turns, on tasks that it helps and that it cannot.

python benchmarks/speculation.py [--model NAME] [--quantization w8a8]
"""

import argparse
import statistics
import time
from pathlib import Path

from hexinfer import LLM, SamplingParams

PASSAGE = (Path(__file__).parents[1] / "tests/data/prose.txt").read_text().split("\n\n")[0]
CODE = '''def summarise(orders):
    """Totals for each customer, largest first."""
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        totals[order.customer] = totals.get(order.customer, 0) + order.price * order.quantity
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [f"{customer}: {total:.2f}" for customer, total in ranked]
'''
# A prompt and a temperature.
TASKS = {
    "quote a passage": (f"Repeat this text exactly:\n\n{PASSAGE}", 0),
    "edit a function": (f"Rename the function to report:\n\n```python\n{CODE}```", 0),
    "explain, greedy": ("Why do the seasons change?", 0),
    "write a story, temperature 1": ("Write a short story about a ferry pilot.", 1),
}


def decode(llm: LLM, prompt: str, temperature: float) -> tuple[list[int], float]:
    """The answer, and the rate of the tokens after its first."""
    params = SamplingParams(temperature=temperature, max_tokens=160, seed=0)
    request = llm.engine.prepare_chat([{"role": "user", "content": prompt}], params)
    tokens, times = [], []
    for delta in llm.stream(request):
        tokens += delta.token_ids
        times.append(time.perf_counter())
    return tokens, (len(tokens) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    plain, drafting = (
        LLM(arguments.model, quantization=arguments.quantization, speculative_config=config)
        for config in (None, "ngram")
    )
    print("| task | tokens | guesses right | off, tokens/s | on, tokens/s | ratio (range) | same |")
    print("|---|---|---|---|---|---|---|")
    for name, task in TASKS.items():
        before = drafting.engine.stats()
        answer, expected = (decode(llm, *task)[0] for llm in (drafting, plain))
        after = drafting.engine.stats()
        right = after.accepted_tokens - before.accepted_tokens
        pairs = [
            [decode(llm, *task)[1] for llm in (plain, drafting)] for _ in range(arguments.rounds)
        ]
        ratios = [on / off for off, on in pairs]
        rates = " | ".join(f"{statistics.median(side):.1f}" for side in zip(*pairs, strict=True))
        print(
            f"| {name} | {len(answer)} | {right} of {after.draft_tokens - before.draft_tokens} "
            f"| {rates} | {statistics.median(ratios):.2f}x ({min(ratios):.2f} to "
            f"{max(ratios):.2f}) | {'yes' if answer == expected else 'no'} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
