"""Quantised products on RISC-V beside ggml's and oneDNN's, with no board. None is a timing.

    python benchmarks/riscv_kernels.py instructions   counts what the emulator executes for W8A8
    python benchmarks/riscv_kernels.py grouped        the same for Q4_0, Q4_K and Q6_K
    python benchmarks/riscv_kernels.py cycles         replays W8A8's instructions in llvm-mca

CROSS_COMPILER=gcc measures GCC's build and not clang's.
"""

import argparse
import functools
import itertools
import math
import re
import sys
from collections.abc import Iterator

from emulation import GROUPED_LAYERS, SCRIPTS, TOOLS, Matmul, run

LLVM = TOOLS / "mca/usr/lib/llvm-22/bin"

# SmolLM2-135M's, as inputs and outputs.
LAYERS = {
    "q, k, v": (576, 960),
    "o": (576, 576),
    "gate or up": (576, 1536),
    "down": (1536, 576),
    "head": (576, 49152),
}
GROUPED_TARGETS = {"q4_0": 3, "q4_k": 3, "q6_k": 2}
ROWS = (1, 32)
TARGETS = {"ggml": 3, "onednn": 10}
CORES = {"spacemit-x60": 256, "sifive-p670": 128}
MODELLED_LAYER = LAYERS["o"]
# llvm-mca's time grows with the square of its input, so a trace is modelled in pieces.
LONGEST_PIECE = 4000


@functools.cache
def matmul() -> Matmul:
    return Matmul("riscv64", "riscv64_v")


def emulate(
    vlen: int,
    side: str,
    rows: int,
    layer: tuple[int, int],
    weights: str = "w8a8",
    trace: bool = False,
) -> str:
    cpu = f"rv64,v=true,vext_spec=v1.0,vlen={vlen}"
    return matmul().executed(cpu, side, weights, rows, layer, trace)


def count_instructions(layers: list[str], peers: list[str]) -> bool:
    print("| layer | M | VLEN | hexinfer |", *(f"{peer} | ratio |" for peer in peers))
    print("|---|" + "---:|" * (3 + 2 * len(peers)))
    met = True
    for name, rows, vlen in itertools.product(layers, ROWS, (128, 256)):
        ours = int(emulate(vlen, "hexinfer", rows, LAYERS[name]))
        cells = [name, rows, vlen, f"{ours:,}"]
        for peer in peers:
            theirs = int(emulate(vlen, peer, rows, LAYERS[name]))
            cells += [f"{theirs:,}", f"{theirs / ours:.1f}"]
            met &= theirs >= TARGETS[peer] * ours
        print("|", *(f"{cell} |" for cell in cells), flush=True)
    return met


def count_grouped_instructions() -> bool:
    print("| type | inputs x outputs | M | VLEN | hexinfer | ggml | ratio |")
    print("|---|---|" + "---:|" * 5)
    met = True
    for name, layer, rows, vlen in itertools.product(
        GROUPED_TARGETS, GROUPED_LAYERS, ROWS, (128, 256)
    ):
        ours, ggml = (
            int(emulate(vlen, side, rows, layer, weights=name)) for side in ("hexinfer", "ggml")
        )
        cells = (name.upper(), "{} x {}".format(*layer), rows, vlen, f"{ours:,}", f"{ggml:,}")
        print("|", *(f"{cell} |" for cell in cells), f"{ggml / ours:.1f} |", flush=True)
        met &= ggml >= GROUPED_TARGETS[name] * ours
    return met


def pieces(assembly: str) -> Iterator[str]:
    """Cut after a return where possible, so that a kernel's calls give the same pieces."""
    # The models lack prefetches and fences, so a load stands in for each.
    lines = re.sub(r"(prefetch|fence).*", "lb zero, 0(sp)", assembly).splitlines()
    piece: list[str] = []
    for line in lines:
        piece.append(line)
        if len(piece) >= LONGEST_PIECE or (line.strip() == "ret" and len(piece) > 400):
            yield "\n".join(piece)
            piece = [each for each in piece if "vset" in each][-1:]
    yield "\n".join([*piece, "nop"])


@functools.cache
def modelled_cycles(core: str, assembly: str) -> int:
    report = run(
        *(LLVM / "llvm-mca", "-mtriple=riscv64", f"-mcpu={core}", "-iterations=1"),
        *("-call-latency=1", "-all-views=false", "-summary-view"),
        text=assembly,
    )
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0])


def peak(core: str) -> float:
    """Of independent vwmacc into 32 bits, the instruction that an exact sum needs."""
    products = "".join(f"vwmacc.vx v{sums}, a1, v28\n" for sums in range(0, 28, 4))
    lanes = 2 * CORES[core] // 16
    assembly = "vsetvli a0, zero, e16, m2, ta, ma\n" + 1000 * products
    return 7000 * lanes / modelled_cycles(core, assembly)


def executed(core: str, side: str, rows: int) -> list[str]:
    trace = emulate(CORES[core], side, rows, MODELLED_LAYER, trace=True)
    disassemble = (LLVM / "llvm-mc", "--disassemble", "-triple=riscv64", f"-mcpu={core}")
    return list(pieces(run(*disassemble, text=trace)))


def inner_loop(piece: str) -> str:
    """From the vsetvli before the first vwmacc, to the last vwmacc."""
    start = piece.rindex("vset", 0, piece.index("vwmacc"))
    return piece[start:].rpartition("vwmacc")[0] + re.findall("vwmacc.*", piece)[-1]


def model_cycles() -> None:
    print("| core | M | peak | inner loop | of peak | whole op | ggml, whole op |")
    print("|---|" + "---:|" * 6)
    for core, rows in itertools.product(CORES, ROWS):
        ours, ggml = executed(core, "hexinfer", rows), executed(core, "ggml", rows)
        loops = [inner_loop(piece) for piece in ours if "vwmacc" in piece]
        inner, whole, theirs = (
            rows * math.prod(MODELLED_LAYER) / sum(modelled_cycles(core, piece) for piece in each)
            for each in (loops, ours, ggml)
        )
        top = peak(core)
        cells = f"{top:.1f} | {inner:.1f} | {inner / top:.0%} | {whole:.1f} | {theirs:.1f}"
        print(f"| {core} | {rows} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=("instructions", "grouped", "cycles"))
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--peers", nargs="+", choices=TARGETS, default=list(TARGETS))
    arguments = parser.parse_args()
    if arguments.measure == "cycles":
        run(SCRIPTS / "fetch", "mca", CROSS_TARGET="riscv64")
        model_cycles()
    elif arguments.measure == "grouped":
        if not count_grouped_instructions():
            sys.exit(f"A ratio is below its target: {GROUPED_TARGETS}.")
    elif not count_instructions(arguments.layers, arguments.peers):
        sys.exit(f"A ratio is below its target: {TARGETS}.")


if __name__ == "__main__":
    main()
