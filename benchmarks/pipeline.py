"""A pipeline with one core for each stage, beside one rank on one core, in turns.

    python benchmarks/pipeline.py HuggingFaceTB/SmolLM2-360M-Instruct --quantization w8a8

Each round decodes 32 sequences from short prompts. Their prefill is not timed.
"""

import argparse
import statistics
import time

from hexinfer import LLM, SamplingParams

TARGET = 1.6


def decode_rate(llm: LLM, sequences: int, tokens: int) -> float:
    engine, params = llm.engine, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    waiting = {
        engine.add(engine.prepare({"prompt_token_ids": [100 + n] * 16}, params))
        for n in range(sequences)
    }
    while waiting:
        waiting -= {delta.request_id for delta in engine.step()}
    made, start = 0, time.perf_counter()
    while engine.unfinished:
        made += len(engine.step())
    return made / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--quantization")
    for name, default in {"stages": 2, "sequences": 32, "tokens": 48, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    options = {"device": "cpu", "threads": 1, "quantization": given.quantization}
    options |= {"max_model_len": 512, "enable_prefix_caching": False}
    with (
        LLM(given.model, **options) as one,
        LLM(given.model, pipeline_parallel_size=given.stages, **options) as several,
    ):
        rounds = [
            [decode_rate(llm, given.sequences, given.tokens) for llm in (one, several)]
            for _ in range(given.rounds)
        ]
        first = several.plan.memory.footprint.weights / one.plan.memory.footprint.weights
        print(
            f"{several.plan.decisions['pipeline_parallel_size'].reason}: {first:.0%} of the weights"
        )
    alone, together = map(statistics.median, zip(*rounds, strict=True))
    print(f"one core {alone:.0f} tokens/s, {given.stages} stages {together:.0f}")
    print(f"{together / alone:.2f}x; the target for 2 stages is {TARGET}x")


if __name__ == "__main__":
    main()
