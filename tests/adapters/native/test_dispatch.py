"""Which x86 ISAs are offered. The contracts run on those, so none may go missing unnoticed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from hexinfer.adapters.shared.native.adapter import usable_isas

CPUINFO = Path("/proc/cpuinfo")
LISTED = CPUINFO.exists() and re.search(r"^flags\s*:(.*)$", CPUINFO.read_text(), re.MULTILINE)
FLAGS = set(LISTED[1].split()) if LISTED else set()

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512bw", "avx512dq", "avx512vl"}
FASTEST_FIRST = {
    "amx": AVX512 | {"avx512_vnni", "avx512_bf16", "amx_tile", "amx_int8", "amx_bf16"},
    "avx512_vnni": AVX512 | {"avx512_vnni"},
    "avx_vnni": AVX2 | {"avx_vnni"},
    "avx512": AVX512,
    "avx2": AVX2,
    "portable": set(),
}

# Linux refuses the tiles to a process with a signal stack that could not hold them.
WITH_A_SMALL_SIGNAL_STACK = """
import ctypes
from hexinfer.adapters.shared.native.adapter import usable_isas

memory = ctypes.create_string_buffer(8192)
stack = (ctypes.c_size_t * 3)(ctypes.addressof(memory), 0, len(memory))
assert ctypes.CDLL(None).sigaltstack(stack, None) == 0
print(usable_isas()[0])
"""


@pytest.mark.native
@pytest.mark.skipif(not FLAGS, reason="needs Linux on x86")
def test_every_isa_that_linux_lists_is_offered():
    offered = [isa for isa in usable_isas() if isa != "amx_model"]
    assert offered == [isa for isa, needs in FASTEST_FIRST.items() if needs <= FLAGS]


@pytest.mark.skipif("amx_int8" not in FLAGS, reason="needs AMX")
def test_vnni_is_chosen_if_linux_refuses_the_tiles():
    command = [sys.executable, "-c", WITH_A_SMALL_SIGNAL_STACK]
    assert subprocess.check_output(command, text=True).split() == ["avx512_vnni"]
