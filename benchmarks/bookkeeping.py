"""The engine's own time, with a device that computes nothing, at two sizes ten times apart.

python benchmarks/bookkeeping.py
"""

import random
import time
from collections.abc import Sequence

import attrs
import torch

from hexinfer import LLM, SamplingParams
from hexinfer.adapters.reference import ReferenceAdapter
from hexinfer.adapters.shared.torch_device import TorchDevice
from hexinfer.ports import Command, Kernels, KernelSettings, Program, SampleResults, StepShape

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = range(1000, 1200)


class Babbler(TorchDevice):
    """A device and a sampling op in one. Its steps only write made-up tokens."""

    def bind(self, logits: object, settings: object, results: SampleResults, **_: int) -> Command:
        self._tokens, self._random = results.tokens.numpy(), random.Random(0)
        return self

    def compile(self, commands: Sequence[Command]) -> Program:
        return self

    def run(self, shape: StepShape) -> None:
        self._tokens[: shape.samples] = self._random.choices(WORDS, k=shape.samples)


class Idle(ReferenceAdapter):
    def open(self, settings: KernelSettings) -> Kernels:
        babbler = Babbler()
        return attrs.evolve(super().open(settings), device=babbler, sample=babbler)


def seconds(llm: LLM, requests: int, length: int) -> float:
    words = random.Random(requests + length)
    params = SamplingParams(max_tokens=length, ignore_eos=True, stop=["never said"])
    times = []
    for _ in range(3):
        prompts = [{"prompt_token_ids": words.choices(WORDS, k=40)} for _ in range(requests)]
        start = time.process_time()
        llm.generate(prompts, params, use_tqdm=False)
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    torch.set_num_threads(1)
    roomy, tight = {}, {"kv_cache_memory_bytes": "256MiB"}
    cases = {
        "requests": (roomy, (500, 16), (5000, 16)),
        "output length": (roomy, (4, 800), (4, 8000)),
        "output length, prompt lookup on": ({"speculative_config": "ngram"}, (4, 800), (4, 8000)),
        "output length, with preemption": (tight, (4, 800), (4, 8000)),
    }
    print("| ten times the | requests x tokens | µs a token, before and after | time |")
    print("|---|---|---|---|")
    for name, (options, *sizes) in cases.items():
        with LLM(MODEL, adapters=[Idle()], load_format="dummy", **options) as llm:
            times = [seconds(llm, *size) for size in sizes]
        each = ", ".join(f"{1e6 * t / (n * k):.0f}" for t, (n, k) in zip(times, sizes, strict=True))
        shapes = " to ".join(f"{n:,} x {k:,}" for n, k in sizes)
        print(f"| {name} | {shapes} | {each} | {times[1] / times[0]:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
