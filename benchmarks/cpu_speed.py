"""hexinfer beside llama.cpp, in turns, on one machine: W8A8 against Q8_0, bfloat16 against F16.

    python benchmarks/cpu_speed.py --peer DIR [--only WORD ...]
    python benchmarks/cpu_speed.py --peer DIR --files A.gguf B.gguf [--depth 8192]

DIR holds build/bin/llama-bench, build/bin/llama-batched-bench, and NAME-Q8_0.gguf and
NAME-F16.gguf for each model. With --files, both sides run those instead, and decoding is also set
beside the rate at which read_bandwidth.cpp reads as many bytes as a token's weights have. With
--depth, they prefill and decode after so many cached tokens instead.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from cpu_scaling import build_reader

from hexinfer import LLM, SamplingParams
from hexinfer.domain.planning.decode_speed import decode_bytes

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
SHORT, LONG, DECODE = 512, 4096, 128
BATCH, BATCH_PROMPT, BATCH_DECODE = 16, 8, 32
DEEP_DECODE = 32
CROWDED_DECODE = 16  # the peer may take a second for each
Rate = Callable[[], float]
Prompt = dict[str, list[int]]


class Ours:
    """Through `LLM`, so sampling, text and scheduling are all on the clock."""

    def __init__(
        self, model: str, threads: int, quantization: str | None, **options: object
    ) -> None:
        self.llm = LLM(model, device="cpu", quantization=quantization, threads=threads, **options)
        self._random = random.Random(0)
        self._context = self._prompt(LONG)
        self._seconds(1, SHORT, 8)  # touches the buffers

    def prefill(self, length: int) -> float:
        return length / self._seconds(1, length, 1)

    def decode(self, tokens: int = DECODE) -> float:
        return tokens / self._seconds(1, 1, tokens)

    def deep_decode(self) -> float:
        """Neither side counts the time that it takes to fill the context."""
        return self.steady_decode(DECODE, self._context)

    def steady_decode(self, tokens: int, context: Prompt | None = None) -> float:
        """From the first token on."""
        params = SamplingParams(max_tokens=1 + tokens, ignore_eos=True)
        times = [time.perf_counter() for _ in self.llm.stream(context or self._prompt(1), params)]
        return tokens / (times[-1] - times[0])

    def at_depth(self, depth: int, rounds: int) -> tuple[list[float], list[float]]:
        """Each round's prefill and decode. The context is filled once, and then found cached."""
        context = self._prompt(depth)
        self.steady_decode(1, context)
        prefills, one_token = [], SamplingParams(max_tokens=1)
        for _ in range(rounds):
            ids = context["prompt_token_ids"] + self._prompt(SHORT)["prompt_token_ids"]
            start = time.perf_counter()
            self.llm.generate([{"prompt_token_ids": ids}], one_token, use_tqdm=False)
            prefills.append(SHORT / (time.perf_counter() - start))
        return prefills, [self.steady_decode(DEEP_DECODE, context) for _ in range(rounds)]

    def batch(self) -> float:
        # The peer reports its decode steps alone, so the prompts' step is taken off.
        whole = self._seconds(BATCH, BATCH_PROMPT, 1 + BATCH_DECODE)
        return BATCH * BATCH_DECODE / (whole - self._seconds(BATCH, BATCH_PROMPT, 1))

    def _prompt(self, length: int) -> Prompt:
        ids = range(self.llm.plan.model.vocab_size)
        return {"prompt_token_ids": self._random.choices(ids, k=length)}

    def _seconds(self, sequences: int, length: int, new_tokens: int) -> float:
        prompts = [self._prompt(length) for _ in range(sequences)]
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
        start = time.perf_counter()
        self.llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - start


class Peer:
    def __init__(self, folder: Path, file: Path, threads: int) -> None:
        self._programs = folder / "build" / "bin"
        self._common = ["-t", str(threads), "-m", str(file)]
        self._threads = threads

    def prefill(self, length: int) -> float:
        # Its warm-up is the whole prompt again, which a long one does not need.
        return self._bench(
            f"-p {length} -n 0 " + ("-r 1 --no-warmup" if length > SHORT else "-r 2")
        )

    def decode(self, tokens: int = DECODE) -> float:
        return self._bench(f"-p 0 -n {tokens} -r 1")

    def deep_decode(self) -> float:
        return self._bench(f"-p 0 -n {DECODE} -d {LONG} -r 1")

    def at_depth(self, depth: int, rounds: int) -> tuple[list[float], list[float]]:
        """In one run, which fills the context once and restores it for each round."""
        workload = f"-p {SHORT} -n {DEEP_DECODE} -d {depth} -r {rounds} --no-warmup -o json"
        prefill, decode = json.loads(self._run("llama-bench", workload))
        return prefill["samples_ts"], decode["samples_ts"]

    def batch(self) -> float:
        sizes = f"-c 4096 -npp {BATCH_PROMPT} -ntg {BATCH_DECODE} -npl {BATCH}"
        output = self._run(
            "llama-batched-bench", f"-tb {self._threads} {sizes} --output-format jsonl"
        )
        return float(json.loads(output[output.index("{") : output.rindex("}") + 1])["speed_tg"])

    def _bench(self, workload: str) -> float:
        return float(json.loads(self._run("llama-bench", f"{workload} -o json"))[0]["avg_ts"])

    def _run(self, program: str, arguments: str) -> str:
        command = [str(self._programs / program), *self._common, *arguments.split()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def crowded(side: Ours | Peer) -> float:
    with busy_process():
        return side.decode(CROWDED_DECODE)


Workloads = dict[str, Callable[[Ours | Peer], float]]
COMMON: Workloads = {
    "decode, 1 sequence": lambda side: side.decode(),
    f"decode, {BATCH} sequences": lambda side: side.batch(),
    f"prefill, {SHORT} tokens": lambda side: side.prefill(SHORT),
}
# By hexinfer's quantisation and the peer's weights.
WORKLOADS: dict[tuple[str | None, str], Workloads] = {
    ("w8a8", "Q8_0"): COMMON
    | {
        "decode beside a busy process": crowded,
        f"decode, {LONG:,} tokens deep": lambda side: side.deep_decode(),
        f"prefill, {LONG:,} tokens": lambda side: side.prefill(LONG),
    },
    (None, "F16"): {"decode, bfloat16 against F16": lambda side: side.decode()},
}


def in_turns(ours: Rate, peer: Rate, rounds: int) -> str:
    return summary([(ours(), peer()) for _ in range(rounds)])


def summary(pairs: list[tuple[float, float]]) -> str:
    ratios = [a / b for a, b in pairs]
    rates = " | ".join(f"{statistics.median(side):.1f}" for side in zip(*pairs, strict=True))
    return f"{rates} | {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def reads_a_second(file: Path, size: int, threads: int) -> float:
    """Of `size` bytes, out of as many as the file has, since tokens choose different experts."""
    with tempfile.TemporaryDirectory() as folder:
        command = [build_reader(Path(folder)), str(threads), str(file.stat().st_size)]
        return float(subprocess.check_output(command)) / size


def compare_at_depth(peer: Path, file: Path, threads: int, depth: int, rounds: int) -> None:
    """Filling the context takes most of the time, so each side has one turn for all its rounds."""
    longer = {"max_position_embeddings": depth + 2 * SHORT}  # than the file may have
    ours = Ours(str(file), threads, None, hf_overrides=longer)
    rates = [side.at_depth(depth, rounds) for side in (ours, Peer(peer, file, threads))]
    ours.llm.close()
    for label, *sides in zip((f"prefill, {SHORT} tokens", "decode"), *rates, strict=True):
        figures = summary(list(zip(*sides, strict=True)))
        print(f"| {file.name} | {label}, {depth:,} tokens deep | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--files", nargs="+", type=Path, default=[])
    parser.add_argument("--depth", type=int, help="With --files.")
    parser.add_argument("--only", nargs="+", default=[""], help="Words of the workloads to run.")
    arguments = parser.parse_args()
    print("| model | workload | hexinfer, tokens/s | llama.cpp, tokens/s | median ratio (range) |")
    print("|---|---|---|---|---|")
    if arguments.depth:
        for file in arguments.files:
            compare_at_depth(
                arguments.peer, file, arguments.threads, arguments.depth, arguments.rounds
            )
        return
    runs = [(str(file), None, file, COMMON) for file in arguments.files] or [
        (model, quantization, arguments.peer / f"{Path(model).name}-{weights}.gguf", workloads)
        for model in arguments.models
        for (quantization, weights), workloads in WORKLOADS.items()
    ]
    for model, quantization, file, workloads in runs:
        labels = [name for name in workloads if any(word in name for word in arguments.only)]
        if not labels:
            continue
        ours = Ours(model, arguments.threads, quantization)
        peer = Peer(arguments.peer, file, arguments.threads)
        for label in labels:
            sides = (partial(workloads[label], side) for side in (ours, peer))
            print(
                f"| {Path(model).name} | {label} | {in_turns(*sides, arguments.rounds)} |",
                flush=True,
            )
        if arguments.files and "decode, 1 sequence" in labels:
            limit = partial(reads_a_second, file, decode_bytes(ours.llm.plan), arguments.threads)
            share = in_turns(ours.decode, limit, arguments.rounds)
            print(f"| {file.name} | decode, beside the memory limit | {share} |", flush=True)
        ours.llm.close()


if __name__ == "__main__":
    main()
