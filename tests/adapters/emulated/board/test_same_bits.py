"""The emulated processor gives what x86 gives, to the bit, on every ISA that it has."""

import pytest
from adapters.emulated.processor import LESSER
from adapters.emulated.scenarios import REAL, TINY, generate, on_x86


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_model_has_the_logprobs_of_x86(name):
    assert generate(name) == on_x86(name)


@pytest.mark.parametrize("isa", LESSER)
@pytest.mark.parametrize("name", ["bfloat16", "float16", "w8a8-fp8-kv"])
def test_a_lesser_isa_changes_no_bit(name, isa, monkeypatch):
    monkeypatch.setenv("HEXINFER_CPU_ISA", isa)
    assert generate(name) == on_x86(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_smollm_writes_text_with_the_logprobs_of_x86(name):
    found = generate(name)
    assert "Paris" in found["text"]
    assert found == on_x86(name)
