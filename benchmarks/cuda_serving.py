"""What a server's traffic costs on a GPU, beside a plain decode step of the same run.

    python benchmarks/cuda_serving.py 1b|8b|moe [--quantization w8a8]

The shapes are Llama-3.2-1B's, Llama-3.1-8B's and DeepSeek-V2-Lite's, with random weights. Every
figure is a median, through the public API.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from cuda_model import CONFIG, new_prompts, timed

from hexinfer import LLM, SamplingParams

SHAPES = {
    "8b": CONFIG,
    "1b": CONFIG
    | {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "moe": CONFIG
    | {
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "vocab_size": 102_400,
        "hidden_size": 2048,
        "intermediate_size": 10_944,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
    },
}
CLIENTS, REQUESTS, BATCH, STEPS, HISTORY = 32, 400, 64, 128, 32_768


def median_ms(seconds: Callable[[], float], times: int = 5) -> float:
    return 1000 * statistics.median(seconds() for _ in range(times))


def generate(llm: LLM, prompts: list[list[int]], tokens: int, **settings: object) -> float:
    params = SamplingParams.from_keywords(
        {"temperature": 0, "ignore_eos": True, "max_tokens": tokens, **settings}
    )
    given = [{"prompt_token_ids": prompt} for prompt in prompts]
    return timed(lambda *_: llm.generate(given, params, use_tqdm=False), prompts, tokens)


def step_ms(llm: LLM, batch: int, **settings: object) -> float:
    def seconds() -> float:
        whole, first = (
            generate(llm, new_prompts(batch, 32), n, **settings) for n in (1 + STEPS, 1)
        )
        return (whole - first) / STEPS

    return median_ms(seconds, 3)


def traffic(llm: LLM) -> tuple[float, float, float]:
    """Each client sends its next request as its last one ends.

    Gives tokens a second, and the mean milliseconds of a step without a prompt and with one. The
    engine runs a step ahead, so a prompt's cost is spread over two calls of `step`.
    """
    engine, idle, done, tokens = llm.engine, CLIENTS, 0, 0
    arrivals: list[bool] = []
    seconds: list[float] = []
    while done < REQUESTS:
        began = time.perf_counter()
        for _ in range(idle):
            params = SamplingParams(
                temperature=0, max_tokens=random.randint(16, 192), ignore_eos=True
            )
            [prompt] = new_prompts(1, random.randint(16, 256))
            engine.add(engine.prepare({"prompt_token_ids": prompt}, params))
        deltas = engine.step()
        seconds.append(time.perf_counter() - began)
        arrivals.append(idle > 0)
        idle = sum(delta.finished for delta in deltas)
        done, tokens = done + idle, tokens + len(deltas)
    rate = tokens / sum(seconds)
    # The first two calls hold every client's prompt at once.
    arrivals, seconds = arrivals[2:], seconds[2:]
    quiet = (each for at, each in enumerate(seconds) if not any(arrivals[max(0, at - 1) : at + 1]))
    decode = statistics.mean(quiet)
    mixed = (sum(seconds) - decode * arrivals.count(False)) / sum(arrivals)
    return rate, 1000 * decode, 1000 * mixed


def measure(llm: LLM, batches: bool) -> None:
    one = step_ms(llm, 1)
    first = median_ms(lambda: generate(llm, new_prompts(1, 16), 1), 9)
    print(f"first token of 16: {first:.2f} ms, {first / one:.2f} decode steps of {one:.2f} ms")

    [history] = new_prompts(1, HISTORY)
    generate(llm, [history], 1)
    more = median_ms(lambda: generate(llm, [history + new_prompts(1, 32)[0]], 1))
    print(f"32 new tokens on a cached prefix of {HISTORY}: {more:.1f} ms")
    if not batches:
        return

    plain = step_ms(llm, BATCH)
    for settings in ({"repetition_penalty": 1.05, "frequency_penalty": 0.1}, {"logprobs": 5}):
        ratio = step_ms(llm, BATCH, **settings) / plain
        print(f"batch {BATCH}, {settings}: {ratio:.2f}x {plain:.2f} ms")

    rate, decode, mixed = traffic(llm)
    print(f"{CLIENTS} clients: {rate:.0f} tokens/s")
    print(f"their step with a prompt {mixed / decode:.2f}x {decode:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--quantization")
    arguments = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[arguments.shape]))
        options = {"quantization": arguments.quantization, "kv_cache_memory_bytes": "12GiB"}
        llm = LLM(folder, load_format="dummy", max_model_len=HISTORY + 1024, **options)
    print(f"{arguments.shape} on {llm.plan.device.name}")
    measure(llm, arguments.shape != "moe")


if __name__ == "__main__":
    main()
