"""SmolLM2-135M's log-probabilities on a CPU never move by a bit, from release to release.

test_against_transformers.py says that they are right. A change that must move them says so in the
changelog.
"""

import hashlib
import struct

import pytest

from hexinfer import LLM, SamplingParams
from support.models import SMOLLM_135M, random_prompt

DIGESTS = {
    None: "7ed7a7bd223fcfa2c537cc29e9b2e5e5f5e3a9b2ab122d6a9e2f5a0f71d2feb0",
    "w8a8": "d2f6d1afc62825394e0c801b9c2e4e6f5b0c7ab013fd5e413b8e1c4d54046fa3",
}


@pytest.mark.parametrize("quantization", DIGESTS, ids=["bfloat16", "w8a8"])
def test_smollm_gives_the_released_bits(quantization):
    params = SamplingParams(
        temperature=0, max_tokens=16, ignore_eos=True, logprobs=5, prompt_logprobs=5
    )
    with LLM(SMOLLM_135M, device="cpu", quantization=quantization) as llm:
        (result,) = llm.generate(random_prompt(150, vocabulary=49152), params)
    digest = hashlib.sha256()
    for step in result.prompt_logprobs[1:] + result.outputs[0].logprobs:
        for token, found in sorted(step.items()):
            digest.update(struct.pack("<if", token, found.logprob))
    assert digest.hexdigest() == DIGESTS[quantization]
