"""What a server's traffic costs on a GPU, beside a plain decode step of the same run.

    python benchmarks/cuda_serving.py 1b|8b|moe [--quantization w8a8] [--only ROW ...]

The shapes are Llama-3.2-1B's, Llama-3.1-8B's and DeepSeek-V2-Lite's, with random weights. Every
figure is a median, through the public API. The rows are `share`, `first`, `prefix`, `traffic`,
`penalties`, `logprobs` and `grammar`. The last three decode text, with a made-up tokenizer.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from cuda_model import CONFIG, bandwidth, new_prompts, timed
from structured import json_settings, write_tokenizer

from hexinfer import LLM, SamplingParams
from hexinfer.domain.planning.decode_speed import decode_bytes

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

    def run(*_: object) -> None:
        results = llm.generate(given, params, use_tqdm=False)
        assert all(len(result.outputs[0].token_ids) == tokens for result in results)

    return timed(run, prompts, tokens)


def step_seconds(llm: LLM, batch: int, **settings: object) -> float:
    whole, first = (generate(llm, new_prompts(batch, 32), n, **settings) for n in (1 + STEPS, 1))
    return (whole - first) / STEPS


def step_ms(llm: LLM, batch: int, **settings: object) -> float:
    return median_ms(lambda: step_seconds(llm, batch, **settings), 3)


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
    while engine.unfinished:  # or they would slow the next row
        engine.step()
    rate = tokens / sum(seconds)
    # The first two calls hold every client's prompt at once.
    arrivals, seconds = arrivals[2:], seconds[2:]
    quiet = (each for at, each in enumerate(seconds) if not any(arrivals[max(0, at - 1) : at + 1]))
    decode = statistics.mean(quiet)
    mixed = (sum(seconds) - decode * arrivals.count(False)) / sum(arrivals)
    return rate, 1000 * decode, 1000 * mixed


def show_share(llm: LLM) -> None:
    limit, ms = bandwidth(), step_ms(llm, 1)
    share = 1000 * decode_bytes(llm.plan) / ms / limit
    print(f"one sequence: {1000 / ms:.0f} tokens/s, {share:.1%} of {limit / 1e12:.2f} TB/s")


def show_first(llm: LLM) -> None:
    one = step_ms(llm, 1)
    first = median_ms(lambda: generate(llm, new_prompts(1, 16), 1), 9)
    print(f"first token of 16: {first:.2f} ms, {first / one:.2f} decode steps of {one:.2f} ms")


def show_prefix(llm: LLM) -> None:
    [history] = new_prompts(1, HISTORY)
    generate(llm, [history], 1)
    more = median_ms(lambda: generate(llm, [history + new_prompts(1, 32)[0]], 1))
    print(f"32 new tokens on a cached prefix of {HISTORY}: {more:.1f} ms")


def show_traffic(llm: LLM) -> None:
    rate, decode, mixed = traffic(llm)
    print(f"{CLIENTS} clients: {rate:.0f} tokens/s")
    print(f"their step with a prompt {mixed / decode:.2f}x {decode:.2f} ms")


def compare(llm: LLM, name: str, **settings: object) -> None:
    """In turns with plain steps at the same temperature."""
    plain = {"temperature": settings.get("temperature", 0)}
    turns = [[step_seconds(llm, BATCH, **each) for each in (settings, plain)] for _ in range(5)]
    ours, theirs = (1000 * statistics.median(side) for side in zip(*turns, strict=True))
    print(f"batch {BATCH}, {name}: {ours / theirs:.2f}x {theirs:.2f} ms")


def show_penalties(llm: LLM) -> None:
    compare(llm, "penalties", repetition_penalty=1.05, frequency_penalty=0.1)


def show_logprobs(llm: LLM) -> None:
    compare(llm, "5 log-probabilities", logprobs=5)


def show_grammar(llm: LLM) -> None:
    [quote] = llm.get_tokenizer().encode('"', add_special_tokens=False)
    compare(llm, "a JSON schema", **json_settings(quote, llm.plan.model.vocab_size))


ID_ROWS = {"share": show_share, "first": show_first, "prefix": show_prefix, "traffic": show_traffic}
TEXT_ROWS = {"penalties": show_penalties, "logprobs": show_logprobs, "grammar": show_grammar}


def load(shape: str, quantization: str | None = None, *, text: bool = False) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[shape]))
        if text:
            write_tokenizer(Path(folder), SHAPES[shape]["vocab_size"])
        options = {"quantization": quantization, "kv_cache_memory_bytes": "12GiB"}
        return LLM(folder, load_format="dummy", max_model_len=HISTORY + 1024, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--quantization")
    parser.add_argument("--only", nargs="+", choices=ID_ROWS | TEXT_ROWS, metavar="ROW")
    arguments = parser.parse_args()
    usual = ["first", "prefix"] if arguments.shape == "moe" else ID_ROWS | TEXT_ROWS
    random.seed(0)
    for rows in (ID_ROWS, TEXT_ROWS):
        if chosen := [rows[name] for name in arguments.only or usual if name in rows]:
            with load(arguments.shape, arguments.quantization, text=rows is TEXT_ROWS) as llm:
                print(f"{arguments.shape} on {llm.plan.device.name}")
                for show in chosen:
                    show(llm)


if __name__ == "__main__":
    main()
