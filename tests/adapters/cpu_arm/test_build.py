"""What needs no Python in the emulator: the vector types, and the detection on each core."""

import pytest
from adapters.cpu_arm.cores import OFFERED
from adapters.emulated.tools import FLAGS, ROOT, SCRIPTS, hold_vector_types, output_of


@pytest.fixture(autouse=True)
def _target(monkeypatch):
    monkeypatch.setenv("CROSS_TARGET", "aarch64")


@pytest.mark.parametrize("compiler", ["clang", "gcc"])
def test_the_vector_types_equal_scalar_arithmetic(compiler, tmp_path):
    hold_vector_types("neon_types.h", (), tmp_path, CROSS_COMPILER=compiler, ARM_CORE="cortex-a53")


def test_each_core_is_offered_what_it_can_run(tmp_path):
    library = ROOT / ".cache/cross/aarch64/build-clang/csrc/cpu/libcpu_core.a"
    source, program = ROOT / "tests/adapters/cpu_arm/offered.cpp", tmp_path / "offered"
    output_of(SCRIPTS / "c++", *FLAGS, source, library, "-o", program)
    found = {
        core: output_of(SCRIPTS / "emulate", program, ARM_CORE=core).split() for core in OFFERED
    }
    assert found == OFFERED
