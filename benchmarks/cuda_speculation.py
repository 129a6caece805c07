"""A step that checks four draft tokens beside a plain one: Llama-3.1-8B's shape, random weights.

    python benchmarks/cuda_speculation.py [--quantization w8a8]

Times are the engine's whole step. A plain one runs ahead of the host and one with a draft cannot,
so the ratio includes the host's work. The last row adds the cost of an EAGLE-3 head's four runs.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from cuda_model import CONFIG, new_prompts

from hexinfer import LLM, SamplingParams

DRAFT_TOKENS, STEPS, WARM_UP = 4, 40, 16
LOOKUP = {"adaptive": False, "num_speculative_tokens": DRAFT_TOKENS}
HEAD = {
    "speculators_model_type": "eagle3",
    "transformer_layer_config": CONFIG | {"num_hidden_layers": 1},
    "draft_vocab_size": 32_000,
}
# Lookup is always right about one token on end, and has nothing to say of coin tosses.
REPEATING = SamplingParams(temperature=0, max_tokens=512, ignore_eos=True, logit_bias={5: 100})
TOSSING = SamplingParams(temperature=100, max_tokens=512, allowed_token_ids=[5, 6])


def step_time(llm: LLM, params: SamplingParams, context: int, drafted: int) -> float:
    engine = llm.engine
    request = engine.add(engine.prepare({"prompt_token_ids": new_prompts(1, context)[0]}, params))
    for _ in range(WARM_UP):
        engine.step()
    before, start = engine.stats().draft_tokens, time.perf_counter()
    for _ in range(STEPS):
        engine.step()
    seconds = (time.perf_counter() - start) / STEPS
    assert engine.stats().draft_tokens - before == STEPS * drafted
    engine.abort(request)
    engine.step()
    return seconds


def compare(name: str, plain: LLM, drafting: LLM, params: SamplingParams, context: int) -> None:
    turns = [
        (step_time(plain, params, context, 0), step_time(drafting, params, context, DRAFT_TOKENS))
        for _ in range(5)
    ]
    off, on = (1000 * statistics.median(side) for side in zip(*turns, strict=True))
    print(f"| {name} | {context:,} | {off:.2f} | {on:.2f} | {on / off:.3f}x |", flush=True)


def saved(folder: Path, config: object) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization")
    options = {"load_format": "dummy", "quantization": parser.parse_args().quantization}
    options |= {"max_model_len": 8192, "max_num_seqs": 16, "kv_cache_memory_bytes": "2GiB"}
    with tempfile.TemporaryDirectory() as folder:
        model, head = saved(Path(folder, "model"), CONFIG), saved(Path(folder, "head"), HEAD)
        plain = LLM(model, **options)
        print(f"{plain.plan.device.name}, graphs {plain.plan.graphs}")
        print("| drafts from | context | plain, ms | 4 draft tokens, ms | ratio |")
        print("|---|---|---|---|---|")
        with LLM(model, speculative_config=LOOKUP, **options) as drafting:
            for context in (128, 1024, 4096):
                compare("prompt lookup", plain, drafting, REPEATING, context)
        config = LOOKUP | {"model": head, "prompt_lookup_min": 64}
        with LLM(model, speculative_config=config, **options) as drafting:
            compare("an EAGLE-3 head", plain, drafting, TOSSING, 128)


if __name__ == "__main__":
    main()
