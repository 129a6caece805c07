"""Instructions that GGUF's products execute on Arm, beside ggml's, in an emulator. No timing.

CROSS_COMPILER=gcc measures GCC's build and not clang's.
"""

import argparse
import itertools
import sys

from emulation import GROUPED_LAYERS, Matmul

# Each ISA's emulated core, and ggml's build for it. The one with i8mm needs SVE too, which is as
# long here as on Graviton 4, Grace and Axion.
CORES = {
    "neon_i8mm": ("max,sve-max-vq=1,sme=off,pauth-impdef=on", "armv8.6_2"),
    "neon_dotprod": ("neoverse-n1", "armv8.2_2"),
    "neon": ("cortex-a72", "armv8.0_1"),
}
TYPES = ("q8_0", "q4_0", "q4_k")
ROWS = (1, 64)
# ggml is given the better of its counts, with the weights repacked and as they are.
SIDES = ("hexinfer", "ggml", "ggml-plain")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isas", nargs="+", choices=CORES, default=list(CORES))
    parser.add_argument("--types", nargs="+", choices=(*TYPES, "q6_k", "w8a8"), default=TYPES)
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--layer", nargs=2, type=int, metavar=("INPUTS", "OUTPUTS"))
    arguments = parser.parse_args()
    layers = [tuple(arguments.layer)] if arguments.layer else GROUPED_LAYERS
    print("| ISA | type | inputs x outputs | M | hexinfer | ggml | ratio |")
    print("|---|---|---|" + "---:|" * 4)
    met = True
    for isa in arguments.isas:
        core, ggml_build = CORES[isa]
        matmul = Matmul("aarch64", ggml_build)
        for name, layer, rows in itertools.product(arguments.types, layers, arguments.rows):
            ours, *theirs = (int(matmul.executed(core, side, name, rows, layer)) for side in SIDES)
            ggml = min(theirs)
            cells = (isa, name.upper(), "{} x {}".format(*layer), rows, f"{ours:,}", f"{ggml:,}")
            print("|", *(f"{cell} |" for cell in cells), f"{ggml / ours:.2f} |", flush=True)
            met &= ours < ggml
    if not met:
        sys.exit("ggml executes fewer instructions in some case.")


if __name__ == "__main__":
    main()
