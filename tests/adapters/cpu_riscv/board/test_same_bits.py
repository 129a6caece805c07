"""RISC-V gives what x86 gives, to the bit, on every kernel and on both linear backends."""

import pytest
from adapters.cpu_riscv.scenarios import REAL, TINY, generate, on_x86

from hexinfer.adapters.shared.native import usable_isas


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_model_has_the_logprobs_of_x86(name):
    assert generate(name) == on_x86(name)


@pytest.mark.parametrize("isa", [isa for isa in usable_isas()[1:] if isa != "portable"])
@pytest.mark.parametrize("name", ["bfloat16", "float16", "w8a8-fp8-kv"])
def test_the_16_bit_float_extensions_change_no_bit(name, isa, monkeypatch):
    monkeypatch.setenv("HEXINFER_CPU_ISA", isa)
    assert generate(name) == on_x86(name)


# Only these have no float layer, where oneDNN would sum in an order of its own.
@pytest.mark.parametrize("name", ["w8a8", "dynamic-asymmetric", "static-symmetric"])
def test_onednn_has_the_int8_logprobs_of_x86(name):
    assert generate(name, linear_backend="onednn") == on_x86(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_smollm_writes_text_with_the_logprobs_of_x86(name):
    found = generate(name)
    assert "Paris" in found["text"]
    assert found == on_x86(name)
