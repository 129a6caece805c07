"""What TurboQuant's contracts do not reach in the interpreter: fp8 keys, and NVIDIA's assembly."""

import re

import numpy as np
import pytest

from hexinfer.adapters.shared.triton.kernels.turboquant.codes import packing
from hexinfer.adapters.shared.triton.tuning import Tuning
from hexinfer.domain import AttentionSpec
from hexinfer.domain.cache.turboquant import Bits
from hexinfer.testing.contracts.attention import Workload
from hexinfer.testing.contracts.turboquant import hold_attend
from hexinfer.testing.harness.paged import Span
from hexinfer.testing.oracles import turboquant as oracle
from support.triton_ops import host_adapter
from support.turboquant import packed_rig

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def test_attention_reads_fp8_keys_beside_packed_values():
    harness = packed_rig(
        host_adapter(Tuning(shared_memory=64 << 10, processors=4)), "turboquant_k8v4", "float16"
    )
    hold_attend(harness, Workload(AttentionSpec(2, 1, 80), (Span(40, 3), Span(9, 1))))


def permute(low, high, picks):
    """PTX's `prmt`. A pick's fourth bit would spread the byte's sign, and none here may."""
    assert not np.any(picks & 0x8888)
    both = low.astype(np.uint64) | high.astype(np.uint64) << 32
    return sum((both >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i for i in range(4))


def logic(a, b, c, table):
    """PTX's `lop3`."""
    cases = (
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) * (table >> i & 1)
        for i in range(8)
    )
    return sum(cases)


INSTRUCTIONS = {
    "mov.b32": np.copy,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "prmt.b32": permute,
    "lop3.b32": logic,
    "sub.f16x2": lambda a, b: (a.view(np.float16) - b.view(np.float16)).view(np.uint32),
}


def emulate(assembly, words):
    """[words, 4]: what the assembly makes of each 16-bit word, two to a register."""
    registers = {"$4": words.view(np.uint32)}
    for name, operands in re.findall(r"^ *(\w\S+) (.+);", assembly, re.MULTILINE):
        result, *sources = operands.split(", ")
        values = [
            np.full_like(registers["$4"], int(each, 0)) if each[0].isdigit() else registers[each]
            for each in sources
        ]
        registers[result] = INSTRUCTIONS[name](*values).astype(np.uint32)
    return np.stack([registers[f"${i}"].view(np.float16) for i in range(4)], 1)


@pytest.mark.parametrize("bits", [3, 4])
def test_the_assembly_unpacks_every_word_in_either_half_of_a_register(bits):
    words = np.random.default_rng(0).permutation(1 << 16).astype(np.uint16)
    words = np.concatenate((words, np.roll(words, 1)))
    codes = words[:, None] >> np.arange(0, 16, 4) & 15
    made = packing(Bits(bits, bits), ptx=True, paired_gains=False)
    assert np.array_equal(emulate(made.value_assembly, words), codes - 2 ** (bits - 1))
    # A 3-bit key comes with its sign moved up to the fourth bit.
    expected = oracle.levels(bits).numpy()[codes if bits == 4 else (codes & 3) + (codes >> 3) * 4]
    assert np.array_equal(emulate(made.key_assembly, words), expected)
