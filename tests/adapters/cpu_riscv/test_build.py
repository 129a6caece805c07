"""What needs no Python in the emulator: the vector types, the detection and the build's option."""

from pathlib import Path

import pytest
from adapters.emulated.tools import FLAGS, ROOT, SCRIPTS, hold_vector_types, output_of, run

HERE = Path(__file__).resolve().parent
RATIFIED, ILLEGAL = 0xC0, 1 << 63


@pytest.fixture(autouse=True, scope="module")
def _target():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSS_TARGET", "riscv64")
        yield


@pytest.mark.parametrize("compiler", ["clang", "gcc"])
@pytest.mark.parametrize(
    ("vlen", "extensions"),
    [(128, ""), (128, "zvfh zvfbfmin"), (256, "zvfh"), (512, "zvfh zvfbfmin"), (1024, "")],
)
def test_the_vector_types_equal_scalar_arithmetic(compiler, vlen, extensions, tmp_path):
    march = "_".join([f"-march=rv64gcv_zvl{vlen}b", *extensions.split()])
    core = {"CROSS_COMPILER": compiler, "VLEN": vlen, "RISCV_EXTENSIONS": extensions}
    hold_vector_types("rvv_types.h", (march, "-mrvv-vector-bits=zvl"), tmp_path, **core)


@pytest.fixture(scope="module")
def vector_unit(tmp_path_factory):
    program = tmp_path_factory.mktemp("unit") / "vector_unit"
    sources = (HERE / "vector_unit.cpp", ROOT / "csrc/cpu/runtime/riscv.cpp")
    output_of(SCRIPTS / "c++", *FLAGS, *sources, "-o", program)
    return program


@pytest.mark.parametrize(
    ("has_v", "vtype", "harts", "expected"),
    [
        (1, RATIFIED, ["rv64imafdcv_zicbom_zvfh_zvfhmin"] * 2, "256 zvfh"),
        (1, RATIFIED, ["rv64imafdcv_zvfbfmin_zvfh"], "256 zvfh zvfbfmin"),
        (1, RATIFIED, ["rv64imafdcv_zvfhmin"], "256"),
        (1, RATIFIED, ["rv64imafdcv", "rv64imafdcv_zvfh"], "256"),
        (1, RATIFIED, ["rv64imafdcv_zvfh", "rv64imafdcv"], "256"),
        (1, RATIFIED, [], "256"),
        (1, ILLEGAL, ["rv64imafdcvsu"], "0 draft"),
        (0, 0, ["rv64imafdcv_zvfh"], "0"),
    ],
)
def test_only_what_every_hart_can_run_is_used(vector_unit, has_v, vtype, harts, expected):
    cpuinfo = "".join(f"processor\t: {i}\nisa\t\t: {isa}\n\n" for i, isa in enumerate(harts))
    assert output_of(SCRIPTS / "emulate", vector_unit, has_v, vtype, 32, cpuinfo) == expected


def configure(folder, length):
    return run(*(SCRIPTS / "configure", folder), HEXINFER_RVV_VLEN=length, CROSS_COMPILER="clang")


@pytest.mark.parametrize("length", ["64", "192", "-128", "wide", "OFF", "131072"])
def test_a_bad_length_stops_configuration(length, tmp_path):
    done = configure(tmp_path, length)
    assert done.returncode != 0
    assert f"HEXINFER_RVV_VLEN is '{length}'" in done.stderr


def test_a_length_narrows_the_build(tmp_path):
    for length in ("0", "2048"):
        assert configure(tmp_path, length).returncode == 0
        rules = (tmp_path / "build.ninja").read_text()
        built = {each for each in ("128", "256", "512", "1024", "2048") if f"zvl{each}b" in rules}
        assert built == {length} - {"0"}
        assert "isa_portable" in rules


def test_the_runner_refuses_a_length_that_it_cannot_emulate():
    done = run(SCRIPTS / "run", "--help", VLEN=96)
    assert done.returncode == 2
    assert "VLEN is '96'" in done.stderr


def test_the_runner_runs_the_command_line():
    assert "generate" in output_of(SCRIPTS / "run", "--help", VLEN=0)
