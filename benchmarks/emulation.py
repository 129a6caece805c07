"""One matmul in an emulator that counts instructions: what the Arm and RISC-V benchmarks share."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS, TOOLS = ROOT / "scripts/cross", ROOT / ".cache/cross"
# A K type's inputs are a multiple of 256: SmolLM2-135M's down, and SmolLM2-1.7B's o.
GROUPED_LAYERS = ((1536, 576), (2048, 2048))


def run(*command: object, text: str | None = None, **variables: str) -> str:
    words, environment = list(map(str, command)), os.environ | variables
    done = subprocess.run(words, input=text, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


class Matmul:
    """emulated_matmul.cpp, built for a target with one of Debian's builds of ggml."""

    def __init__(self, target: str, ggml_build: str) -> None:
        self._target, home = target, TOOLS / target
        build = home / f"build-{os.environ.get('CROSS_COMPILER', 'clang')}"
        self._program, self._plugin = build / f"matmul-{ggml_build}", build / "plugin.so"
        run(SCRIPTS / "build", CROSS_TARGET=target)
        run(SCRIPTS / "fetch", "ggml", "counter", CROSS_TARGET=target)
        ggml, system = (home / part / f"usr/lib/{target}-linux-gnu" for part in ("ggml", "sysroot"))
        (backend,) = ggml.glob(f"ggml/*/libggml-cpu-{ggml_build}.so")
        onednn = (ROOT / "csrc/cpu/onednn/matmul.cpp", system / "libdnnl.so")
        run(
            *(SCRIPTS / "c++", "-std=c++20", "-O2", "-o", self._program, f"-I{ROOT}/csrc/cpu"),
            *("-idirafter", home / "ggml/usr/include", ROOT / "benchmarks/emulated_matmul.cpp"),
            *(onednn if target == "riscv64" else ()),
            *(build / "csrc/cpu/libcpu_core.a", backend, ggml / "libggml-base.so"),
            system / "libgomp.so.1",
            f"-Wl,--allow-shlib-undefined,-rpath,{ggml}:{backend.parent},--disable-new-dtags",
            CROSS_TARGET=target,
        )
        plugin = ROOT / "benchmarks/emulator_plugin.cpp"
        run("c++", "-O2", "-shared", "-fPIC", "-o", self._plugin, plugin)

    def executed(
        self,
        cpu: str,
        side: str,
        weights: str,
        rows: int,
        layer: tuple[int, int],
        trace: bool = False,
    ) -> str:
        """How many instructions, or with `trace` each one's bytes."""
        return run(
            *(TOOLS / f"counter/usr/bin/qemu-{self._target}", "-cpu", cpu),
            *("-L", TOOLS / self._target / "sysroot", "-E", "OMP_NUM_THREADS=1"),
            *("-plugin", f"{self._plugin},trace=on" if trace else self._plugin),
            *(self._program, side, weights, rows, *layer),
        )
