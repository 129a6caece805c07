"""The engine's own time, with a device that computes nothing, at two sizes ten times apart.

Then the scheduler's alone.

python benchmarks/bookkeeping.py
"""

import random
import time
from collections.abc import Sequence

import attrs
import torch

from hexinfer import LLM, SamplingParams
from hexinfer.adapters.reference import ReferenceAdapter
from hexinfer.adapters.shared.torch_device import Loop, TorchDevice
from hexinfer.domain import StepLimits
from hexinfer.domain.scheduling.scheduler import Scheduler
from hexinfer.domain.scheduling.sequence import TokenSequence
from hexinfer.ports import Command, Kernels, KernelSettings, Program, SampleResults, StepShape

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = range(1000, 1200)


class Babbler(TorchDevice):
    """A device and a sampling op in one. Its steps only write made-up tokens."""

    def bind(self, logits: object, settings: object, results: SampleResults, **_: int) -> Command:
        self._tokens, self._random = results.tokens.numpy(), random.Random(0)
        return self

    def compile(self, commands: Sequence[Command]) -> Program:
        """Only the sampling op's program does anything."""
        return self if len(commands) == 1 else Loop(())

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


def scheduling(requests: int, length: int, blocks: int, *, together: bool) -> tuple[float, int]:
    """Seconds and steps. `together` makes them the prompts of one request."""
    scheduler = Scheduler[TokenSequence](blocks, 16, StepLimits(tokens=512, sequences=64))
    words, steps = random.Random(0), 0
    for number in range(requests):
        prompt = words.choices(WORDS, k=40)
        scheduler.add(TokenSequence(prompt, 40 + length, group=None if together else number))
    start = time.process_time()
    while chunks := scheduler.schedule():
        steps += 1
        for sequence in (chunk.sequence for chunk in chunks if chunk.samples):
            sequence.in_flight -= 1
            sequence.tokens.append(steps)
            if len(sequence.tokens) == sequence.max_length:
                scheduler.remove(sequence)
    return time.process_time() - start, steps


def scheduler_alone() -> None:
    cases = {
        "requests, with preemption": (300, False, (200, 64), (2000, 64)),
        "prompts of one request, with preemption": (300, True, (200, 64), (2000, 64)),
        "output length, with preemption": (728, False, (4, 800), (4, 8000)),
    }
    print("\n| the scheduler alone: ten times the | requests x tokens | steps | time |")
    print("|---|---|---|---|")
    for name, (blocks, together, *sizes) in cases.items():
        turns = [[scheduling(*size, blocks, together=together) for size in sizes] for _ in range(5)]
        (short, few), (long, many) = map(min, zip(*turns, strict=True))
        shapes = " to ".join(f"{n:,} x {k:,}" for n, k in sizes)
        print(f"| {name} | {shapes} | {many / few:.1f}x | {long / short:.1f}x |", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    roomy, tight = {}, {"kv_cache_memory_bytes": "256MiB"}
    cases = {
        "requests": (roomy, (500, 16), (5000, 16)),
        "requests, with preemption": ({"kv_cache_memory_bytes": "100MiB"}, (200, 48), (2000, 48)),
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
    scheduler_alone()
