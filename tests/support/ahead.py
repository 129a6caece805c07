"""Requests in which each token depends on what the host made of the one before."""

from hexinfer import SamplingParams

from .models import random_prompt

SMALL = {"kv_cache_memory_bytes": 14 * 16 * 768, "max_num_batched_tokens": 32, "max_num_seqs": 8}
"""For the tiny model, so that it preempts."""
_USUAL = SamplingParams(seed=3, max_tokens=24)
LETTERS = _USUAL.replace(structured_outputs={"regex": "([a-m][0-9][n-z]){6}"})
CONSTRAINED = [
    _USUAL.replace(temperature=0, repetition_penalty=1.5, frequency_penalty=0.7, logprobs=3),
    _USUAL.replace(n=2, presence_penalty=2, allowed_token_ids=range(40, 70)),
    _USUAL.replace(bad_words=["ab", "ca", "bb"], allowed_token_ids=[64, 65, 66]),
    _USUAL.replace(logit_bias={257: 100}, min_tokens=9),
    LETTERS.replace(n=5, logprobs=0),
    LETTERS.replace(frequency_penalty=1, bad_words=["a1"]),
    _USUAL.replace(structured_outputs={"regex": "[0-9]{5,}"}, logit_bias={257: 3}),
    _USUAL,
]


def answers(llm, params):
    """Each one's tokens and its end, and the ids that its log-probabilities list."""
    prompts = [random_prompt(20 + 3 * seed, seed) for seed in range(len(params))]
    return [
        (answer.token_ids, answer.finish_reason, [[*step] for step in answer.logprobs or ()])
        for result in llm.generate(prompts, params)
        for answer in result.outputs
    ]
