"""Perplexity and KL divergence from transformers' float32, over the whole vocabulary."""

from hexinfer import LLM


def all_logprobs(model, token_ids, **options):
    """[tokens, vocabulary]: the log-probabilities after each token."""
    with LLM(model, device="cpu", **options) as llm:
        return llm.engine.logits(token_ids).log_softmax(-1)


def perplexity(logprobs, token_ids):
    return logprobs[range(len(token_ids) - 1), token_ids[1:]].mean().neg().exp().item()


def divergence(expected, found):
    pairs = zip(expected.split(256), found.split(256), strict=True)
    return sum((p.exp() * (p - q)).sum().item() for p, q in pairs) / len(expected)
