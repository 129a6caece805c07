"""The measurements behind `hexinfer compare`."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from ..adapters.io.progress import terminal_progress
from ..domain import EngineOptions, HexinferError, SamplingParams
from ..llm import LLM
from ..ports import Tokenizer
from ..wiring import plan_model
from ..wiring.build import follow_if_asked
from .measure import Workload, measure_rates

_WINDOW = 512
_SAMPLE = 256
_LONGEST_TOKEN = 64
# A checkpoint may have rows that no token uses, which a conversion drops.
_MOST_PADDING = 1.01
_OPENINGS = ("The", "def ", "Dear", "In 19", "Question:", "Once upon", "La ", "Theorem")


@attrs.frozen
class Figures:
    perplexity: float
    weight_bytes: int
    prefill: float
    decode: float


@attrs.frozen
class Comparison:
    tokens: int
    kl: float
    """The mean of KL(reference || model) over the tokens, in nats."""
    worst_kl: float
    top1_agreement: float
    perplexity_ratio: float
    model: Figures
    reference: Figures


def compare_models(
    model: str,
    options: dict[str, Any],
    reference: str,
    reference_options: dict[str, Any],
    text: str | None,
    max_tokens: int,
) -> Comparison:
    """One model is in memory at a time: the reference's predictions wait in a temporary file."""
    follow_if_asked(model, EngineOptions.from_keywords(options))
    plans = [
        plan_model(name, EngineOptions.from_keywords(given))
        for name, given in ((model, options), (reference, reference_options))
    ]
    vocabulary, larger = sorted(plan.model.vocab_size for plan in plans)
    if larger > vocabulary * _MOST_PADDING:
        raise _other_vocabulary(model, reference)
    window = min(_WINDOW, *(plan.max_model_len - 1 for plan in plans))

    with tempfile.TemporaryFile() as spilled:
        with LLM(reference, **reference_options) as llm:
            if text is None:
                windows = _samples(llm, min(window, _SAMPLE), max_tokens)
            else:
                windows = _windows(_tokenizer(llm), text, window, max_tokens)
            if max(map(max, windows)) >= vocabulary:
                raise _other_vocabulary(model, reference)
            spelled = [_tokenizer(llm).decode(ids) for ids in windows]
            surprise = 0.0
            for logprobs, loss in _predictions(llm, windows, vocabulary):
                spilled.write(logprobs.numpy().data)
                surprise += loss
            tokens = sum(len(ids) - 1 for ids in windows)
            theirs = _figures(llm, surprise / tokens, window)
        spilled.seek(0)
        with LLM(model, **options) as llm:
            if spelled != [_tokenizer(llm).decode(ids) for ids in windows]:
                raise _other_vocabulary(model, reference)
            surprise, agreed = 0.0, 0
            divergences: list[float] = []
            for logprobs, loss in _predictions(llm, windows, vocabulary):
                expected = torch.empty_like(logprobs)
                spilled.readinto(expected.numpy().data)
                surprise += loss
                agreed += int((expected.argmax(-1) == logprobs.argmax(-1)).sum())
                divergences += map(_divergence, expected, logprobs)
            ours = _figures(llm, surprise / tokens, window)
    return Comparison(
        tokens=tokens,
        kl=sum(divergences) / tokens,
        worst_kl=max(divergences),
        top1_agreement=agreed / tokens,
        perplexity_ratio=ours.perplexity / theirs.perplexity,
        model=ours,
        reference=theirs,
    )


def _windows(tokenizer: Tokenizer, text: str, window: int, most: int) -> list[list[int]]:
    """Each begins as a prompt would, and is scored apart from the others."""
    opening = tokenizer.encode("", add_special_tokens=True)[:1]
    ids = tokenizer.encode(text[: most * _LONGEST_TOKEN], add_special_tokens=False)[:most]
    if len(ids) < 2:
        raise HexinferError("The text has fewer than two tokens. Give a longer one.")
    step = window - len(opening)
    windows = ([*opening, *ids[start : start + step]] for start in range(0, len(ids), step))
    return [each for each in windows if len(each) > 1]


def _samples(llm: LLM, length: int, most: int) -> list[list[int]]:
    prompts, params = [], []
    for seed, start in enumerate(range(0, most, length)):
        size = min(length, most - start)
        opening = _tokenizer(llm).encode(_OPENINGS[seed % len(_OPENINGS)], add_special_tokens=True)
        prompts.append(opening[: max(1, size // 2)])
        new = max(1, size - len(prompts[-1]))
        params.append(SamplingParams(seed=seed, max_tokens=new, ignore_eos=True))
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params)
    return [[*ids, *each.outputs[0].token_ids] for ids, each in zip(prompts, results, strict=True)]


def _predictions(
    llm: LLM, windows: Sequence[list[int]], vocabulary: int
) -> Iterator[tuple[torch.Tensor, float]]:
    """For each window, log-probabilities [tokens - 1, vocabulary], and its loss in nats."""
    with terminal_progress("Scoring", len(windows)) as advance:
        for ids in windows:
            logprobs = llm.engine.logits(ids[:-1])[:, :vocabulary].log_softmax(-1)
            yield logprobs, -logprobs[range(len(ids) - 1), ids[1:]].double().sum().item()
            advance(1)


def _divergence(expected: torch.Tensor, found: torch.Tensor) -> float:
    """Normalised again in float64, or float32's rounding would hide a divergence under 1e-6."""
    p, q = expected.double().log_softmax(-1), found.double().log_softmax(-1)
    return torch.dot(p.exp(), p - q).item()


def _figures(llm: LLM, loss: float, window: int) -> Figures:
    work = Workload(window, new_tokens=min(32, window // 2), batch=1, batch_new_tokens=2)
    rates = measure_rates(llm, work, repeats=1)
    weights = llm.plan.memory.footprint.weights * llm.plan.options.world_size
    return Figures(math.exp(loss), weights, rates.prefill, rates.decode)


def _tokenizer(llm: LLM) -> Tokenizer:
    if llm.engine.tokenizer is None:
        raise HexinferError("Both models need a tokenizer. Name one with --tokenizer.")
    return llm.engine.tokenizer


def _other_vocabulary(model: str, reference: str) -> HexinferError:
    return HexinferError(
        f"{model} and {reference} have different vocabularies, so their predictions cannot be "
        "compared. Choose a reference with the same tokenizer."
    )
