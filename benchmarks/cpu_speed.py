"""hexinfer's W8A8 beside llama.cpp's Q8_0, in turns, on one machine.

    python benchmarks/cpu_speed.py --peer DIR

DIR holds build/bin/llama-bench, build/bin/llama-batched-bench and NAME-Q8_0.gguf for each model.
"""

import argparse
import json
import random
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from hexinfer import LLM, SamplingParams

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
PREFILL, DECODE = 512, 128
BATCH, BATCH_PROMPT, BATCH_DECODE = 16, 8, 32


class Ours:
    """Through `LLM.generate`, so sampling, text and scheduling are all on the clock."""

    def __init__(self, model: str, threads: int) -> None:
        self.llm = LLM(model, quantization="w8a8", threads=threads)
        self._random = random.Random(0)

    def prefill(self) -> float:
        return PREFILL / self._seconds(1, PREFILL, 1)

    def decode(self) -> float:
        return DECODE / self._seconds(1, 1, DECODE)

    def batch(self) -> float:
        # The peer reports its decode steps alone, so the prompts' step is taken off.
        whole = self._seconds(BATCH, BATCH_PROMPT, 1 + BATCH_DECODE)
        return BATCH * BATCH_DECODE / (whole - self._seconds(BATCH, BATCH_PROMPT, 1))

    def _seconds(self, sequences: int, length: int, new_tokens: int) -> float:
        ids = range(self.llm.plan.model.vocab_size)
        prompts = [
            {"prompt_token_ids": self._random.choices(ids, k=length)} for _ in range(sequences)
        ]
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
        start = time.perf_counter()
        self.llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - start


class Peer:
    def __init__(self, folder: Path, model: str, threads: int) -> None:
        self._programs = folder / "build" / "bin"
        self._common = ["-t", str(threads), "-m", str(folder / f"{Path(model).name}-Q8_0.gguf")]
        self._threads = threads

    def prefill(self) -> float:
        return self._bench(f"-p {PREFILL} -n 0")

    def decode(self) -> float:
        return self._bench(f"-p 0 -n {DECODE}")

    def batch(self) -> float:
        sizes = f"-c 4096 -npp {BATCH_PROMPT} -ntg {BATCH_DECODE} -npl {BATCH}"
        output = self._run(
            "llama-batched-bench", f"-tb {self._threads} {sizes} --output-format jsonl"
        )
        return float(json.loads(output[output.index("{") : output.rindex("}") + 1])["speed_tg"])

    def _bench(self, workload: str) -> float:
        return float(json.loads(self._run("llama-bench", f"{workload} -r 2 -o json"))[0]["avg_ts"])

    def _run(self, program: str, arguments: str) -> str:
        command = [str(self._programs / program), *self._common, *arguments.split()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def in_turns(ours: Callable[[], float], peer: Callable[[], float], rounds: int) -> str:
    ours()
    pairs = [(ours(), peer()) for _ in range(rounds)]
    ratios = [a / b for a, b in pairs]
    rates = " | ".join(f"{statistics.median(side):.0f}" for side in zip(*pairs, strict=True))
    return f"{rates} | {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", nargs="+", default=MODELS)
    arguments = parser.parse_args()
    print("| model | workload | hexinfer, tokens/s | llama.cpp, tokens/s | median ratio (range) |")
    print("|---|---|---|---|---|")
    for model in arguments.models:
        ours = Ours(model, arguments.threads)
        peer = Peer(arguments.peer, model, arguments.threads)
        workloads = {
            f"prefill, {PREFILL} tokens": (ours.prefill, peer.prefill),
            "decode, 1 sequence": (ours.decode, peer.decode),
            f"decode, {BATCH} sequences": (ours.batch, peer.batch),
        }
        for label, sides in workloads.items():
            print(
                f"| {Path(model).name} | {label} | {in_turns(*sides, arguments.rounds)} |",
                flush=True,
            )
        ours.llm.close()


if __name__ == "__main__":
    main()
