"""Decoding with speculation and without it, in turns.

    python benchmarks/speculation.py [--gguf FILE] [--only draft useless batch lookup]

`draft` has 20 varied prompts, greedy and at temperature 0.7; with --gguf, that file runs them
greedy too. `useless` has a scrambled draft, and `batch` 32 sequences. `lookup` has no draft
model, and runs only when it is named.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from speculation_prompts import LOOKUP_TASKS, VARIED

from hexinfer import LLM, SamplingParams

# A plain step's time does not depend on the text, and the first are the fastest.
PLAIN_TOKENS = 16
BATCH, BATCH_TOKENS = 32, 48


def decode(llm: LLM, prompt: str, params: SamplingParams) -> tuple[list[int], float]:
    """The answer, and the time for a token after its first. That includes a draft's prefill."""
    request = llm.engine.prepare_chat([{"role": "user", "content": prompt}], params)
    tokens, times = [], []
    for delta in llm.stream(request):
        tokens += delta.token_ids
        times.append(time.perf_counter())
    return tokens, (times[-1] - times[0]) / (len(tokens) - 1)


class Row:
    def __init__(self, name: str, drafting: LLM) -> None:
        self._name, self._stats, self._before = name, drafting.engine.stats, drafting.engine.stats()
        self._turns: list[tuple[int, float, float]] = []
        self._same = True

    def add(self, tokens: int, off: float, on: float, same: bool) -> None:
        """`off` and `on` are seconds a token."""
        self._turns.append((tokens, off, on))
        self._same &= same

    def show(self) -> None:
        counts, *sides = zip(*self._turns, strict=True)
        off, on = (1 / statistics.fmean(side, counts) for side in sides)
        ratios = [slow / fast for _, slow, fast in self._turns]
        kept, drafted = (
            getattr(self._stats(), key) - getattr(self._before, key)
            for key in ("accepted_tokens", "draft_tokens")
        )
        print(
            f"| {self._name} | {sum(counts)} | {kept} of {drafted} | {off:.1f} | {on:.1f} "
            f"| {on / off:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {'yes' if self._same else 'no'} |",
            flush=True,
        )


def one_by_one(
    name: str,
    sides: tuple[LLM, LLM],
    prompts: Sequence[str],
    params: SamplingParams,
    plain_tokens: int | None = None,
) -> None:
    (plain, drafting), row = sides, Row(name, sides[1])
    for seed, prompt in enumerate(prompts):
        seeded = params.replace(seed=seed)
        first, off = decode(
            plain, prompt, seeded.replace(max_tokens=plain_tokens or params.max_tokens)
        )
        answer, on = decode(drafting, prompt, seeded)
        row.add(len(answer), off, on, answer[: len(first)] == first)
    row.show()


def together(sides: tuple[LLM, LLM]) -> None:
    """With the prompts' time."""
    row = Row(f"{BATCH} sequences", sides[1])
    params = SamplingParams(temperature=0, max_tokens=BATCH_TOKENS, ignore_eos=True)
    prompts = [f"{n}. {VARIED[n % len(VARIED)]}" for n in range(BATCH)]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    for order in (sides, sides[::-1]):
        times, answers = {}, []
        for llm in order:
            llm.engine.reset_prefix_cache()
            start = time.perf_counter()
            answers.append([each.outputs for each in llm.chat(chats, params, use_tqdm=False)])
            times[llm] = (time.perf_counter() - start) / (BATCH * BATCH_TOKENS)
        row.add(BATCH * BATCH_TOKENS, *(times[llm] for llm in sides), answers[0] == answers[1])
    row.show()


def save_useless(draft: str, folder: Path) -> None:
    """The draft, with each tensor's rows in a random order."""
    import torch
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    source = Path(snapshot_download(draft, allow_patterns=["*.json", "model.safetensors"]))
    for settings in source.glob("*.json"):
        shutil.copy(settings, folder)
    torch.manual_seed(0)
    tensors = load_file(source / "model.safetensors")
    shuffled = {name: x[torch.randperm(len(x))] for name, x in tensors.items()}
    save_file(shuffled, folder / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", default="w8a8")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-quantization")
    parser.add_argument("--gguf")
    parser.add_argument("--tokens", type=int, default=80)
    parser.add_argument("--only", nargs="*", default=["draft", "useless", "batch"])
    arguments = parser.parse_args()
    only, greedy = arguments.only, SamplingParams(temperature=0, max_tokens=arguments.tokens)
    draft = {"model": arguments.draft, "quantization": arguments.draft_quantization}

    def load(config: object, gguf: str | None = None) -> LLM:
        quantization = None if gguf else arguments.quantization
        model = gguf or arguments.model
        llm = LLM(model, quantization=quantization, speculative_config=config, max_model_len=1024)
        llm.generate("Hello", greedy.replace(max_tokens=3), use_tqdm=False)
        return llm

    print("| case | tokens | drafts kept | off, tokens/s | on, tokens/s | ratio (range) | same |")
    print("|---|---|---|---|---|---|---|")
    with load(None) as plain:
        with load(draft) as drafting:
            for temperature in (0, 0.7) if "draft" in only else ():
                name, params = f"temperature {temperature}", greedy.replace(temperature=temperature)
                one_by_one(name, (plain, drafting), VARIED, params, PLAIN_TOKENS)
            if "batch" in only:
                together((plain, drafting))
        if "useless" in only:
            with tempfile.TemporaryDirectory() as folder:
                save_useless(arguments.draft, Path(folder))
                # With no lookup, whose gains would hide the draft's cost.
                with load(draft | {"model": folder, "prompt_lookup_min": 64}) as drafting:
                    short = greedy.replace(max_tokens=arguments.tokens // 2)
                    one_by_one("a useless draft", (plain, drafting), VARIED[:8], short)
        if "lookup" in only:
            with load("ngram") as drafting:
                for name, (prompt, temperature) in LOOKUP_TASKS.items():
                    params = SamplingParams(temperature=temperature, max_tokens=160)
                    one_by_one(name, (plain, drafting), [prompt] * 3, params)
    if arguments.gguf:
        with load(None, arguments.gguf) as plain, load(draft, arguments.gguf) as drafting:
            one_by_one(Path(arguments.gguf).name, (plain, drafting), VARIED, greedy, PLAIN_TOKENS)


if __name__ == "__main__":
    main()
