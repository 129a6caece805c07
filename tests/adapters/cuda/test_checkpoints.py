"""Quantised files as whole models, beside the reference adapter's decoding of them."""

import pytest

from hexinfer import LLM
from support.quantized import FIXTURES
from support.triton_ops import relative_error

FILES = {
    name: FIXTURES / name
    for name in ("awq", "gptq-ordered-phi3", "nvfp4", "w4a16-deepseek", "fp8-deepseek")
} | {"gguf": FIXTURES.parent / "gguf" / "llama.gguf"}
SMALL = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 16}


def logits(model, **options):
    """In chunks of 16, 16 and 1, so that a single row's kernels run too."""
    with LLM(model, **SMALL, **options) as llm:
        return llm.engine.logits([7 * n % 23 for n in range(33)]).cpu()


@pytest.mark.parametrize("name", FILES)
def test_a_quantised_file_follows_the_reference(name):
    expected = logits(FILES[name], device="reference", dtype="float32")
    assert relative_error(logits(FILES[name], device="cuda", dtype="float16"), expected) < 0.01


@pytest.mark.parametrize("quantization", ["w4a8", "fp8"])
def test_quantising_at_load_costs_what_it_does_on_the_reference(tiny_model, quantization):
    floats = logits(tiny_model, device="reference")
    ours, reference = (
        relative_error(logits(tiny_model, quantization=quantization, **where), floats)
        for where in ({"device": "cuda", "dtype": "float16"}, {"device": "reference"})
    )
    assert ours == pytest.approx(reference, rel=0.2)
