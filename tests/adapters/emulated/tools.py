"""Cross-compiling and emulating small programs, from the host."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
SCRIPTS = ROOT / "scripts/cross"
FLAGS = ("-std=c++20", "-O2", "-Wall", "-Werror", "-ffp-contract=off", f"-I{ROOT}/csrc/cpu")


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)


def output_of(*command, **variables):
    done = run(*command, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def hold_vector_types(header, flags, folder, **variables):
    """To scalar arithmetic, with the compiler and on the core that the variables name."""
    output_of(
        *(SCRIPTS / "c++", *FLAGS, "-Wno-unused-function", "-Wno-unused-const-variable", *flags),
        f'-DHEXINFER_ISA_HEADER="isa/{header}"',
        *(HERE / "vector_types.cpp", "-o", folder / "test"),
        **variables,
    )
    output_of(SCRIPTS / "emulate", folder / "test", **variables)
