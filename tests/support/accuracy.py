"""Perplexity and KL divergence from transformers' float32, over the whole vocabulary."""

import torch

from hexinfer import EngineOptions, SamplingParams
from hexinfer.wiring import build_engine
from support.logits import LogitRecorder


def all_logprobs(model, token_ids, **options):
    """[tokens, vocabulary]: the log-probabilities after each token."""
    recorder = LogitRecorder()
    with build_engine(model, EngineOptions(**options), adapters=[recorder]) as engine:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        engine.add(engine.prepare({"prompt_token_ids": token_ids}, params))
        while engine.unfinished:
            engine.step()
    return torch.stack(recorder.rows).log_softmax(-1)


def perplexity(logprobs, token_ids):
    return logprobs[range(len(token_ids) - 1), token_ids[1:]].mean().neg().exp().item()


def divergence(expected, found):
    pairs = zip(expected.split(256), found.split(256), strict=True)
    return sum((p.exp() * (p - q)).sum().item() for p, q in pairs) / len(expected)
