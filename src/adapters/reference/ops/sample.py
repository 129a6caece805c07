"""Sampling in torch, one row at a time."""

import math

import torch
from torch import Tensor

from ....domain.errors import HexinferError
from ....ports import (
    NO_TOKEN,
    Command,
    Runtime,
    SampleResults,
    SampleSettings,
    StepShape,
    check_sample,
)
from ..command import HostCommand, indices, leading


class ReferenceSample:
    def bind(
        self, logits: Tensor, settings: SampleSettings, results: SampleResults, *, vocabulary: int
    ) -> Command:
        check_sample(logits, settings, results, vocabulary)

        def run(shape: StepShape) -> None:
            for row, raw in enumerate(leading(logits, shape.samples)):
                token = int(indices("A target", settings.target[row], len(raw), NO_TOKEN))
                listed = int(settings.logprobs[row])
                if not -1 <= listed <= min(vocabulary, results.top_tokens.shape[1]):
                    raise HexinferError(f"{listed} log-probabilities do not fit the results.")
                if not raw.isfinite().all():
                    token = NO_TOKEN
                elif token == NO_TOKEN:
                    token = _choose(_edited(raw, settings, row)[:vocabulary], settings, row)
                results.tokens[row] = token
                if token != NO_TOKEN and listed >= 0:
                    logprobs = raw.log_softmax(0)
                    results.logprobs[row] = logprobs[token]
                    results.ranks[row] = 1 + (raw[:vocabulary] > raw[token]).sum()
                    if listed:
                        top = raw[:vocabulary].argsort(descending=True, stable=True)[:listed]
                        results.top_tokens[row, :listed] = top
                        results.top_logprobs[row, :listed] = logprobs[top]

        return HostCommand(run)


def _edited(raw: Tensor, settings: SampleSettings, row: int) -> Tensor:
    start, count = int(settings.edit_starts[row]), int(settings.edit_counts[row])
    if not 0 <= start <= start + count <= len(settings.edit_tokens):
        raise HexinferError("A row's edits lie outside the list of edits.")
    edits = slice(start, start + count)
    tokens = indices("An edited token", settings.edit_tokens[edits], len(raw))
    logits, before, penalties = raw.clone(), raw[tokens], settings.edit_penalties[edits]
    penalised = torch.where(before > 0, before / penalties, before * penalties)
    logits[tokens] = penalised + settings.edit_biases[edits]
    if settings.masked[row]:
        ids = torch.arange(len(raw), device=raw.device)
        logits[(settings.masks[row][ids // 32] >> (ids % 32)) & 1 == 0] = -math.inf
    return logits


def _choose(logits: Tensor, settings: SampleSettings, row: int) -> int:
    if not logits.max().isfinite():
        return NO_TOKEN
    if settings.temperature[row] == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()).double() / settings.temperature[row]).exp()
    weights[weights < settings.min_p[row]] = 0
    if 0 < (top_k := int(settings.top_k[row])) < len(weights):
        weights[weights < weights.topk(top_k).values[-1]] = 0
    if settings.top_p[row] < 1:
        ordered = weights.sort(descending=True).values
        running = ordered.cumsum(0)
        weights[weights < ordered[(running < running[-1] * settings.top_p[row]).sum()]] = 0
    running = weights.cumsum(0)
    return int((running <= running[-1] * settings.uniform[row]).sum())


def create(runtime: Runtime) -> ReferenceSample:
    return ReferenceSample()
