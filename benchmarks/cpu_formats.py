"""bfloat16 beside our own W8A8, and a long prompt beside a short one, in turns.

    python benchmarks/cpu_formats.py [--threads 16] [--rounds 3]

The model has Llama-3.2-3B's shape and random weights. The targets are for a processor with AMX,
where W8A8 also runs with its attention on the tiles, which it does not get by default.
"""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path

from cpu_scaling import CONFIG, print_head, print_row
from cpu_speed import LONG, SHORT, Ours, in_turns

from hexinfer.adapters.shared.host import host_facts
from hexinfer.adapters.shared.native.adapter import ISA_VARIABLE, bfloat16_variants, usable_isas
from hexinfer.domain.planning.decode_speed import decode_bytes

LARGER = {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24}
DECODE = 24


def gigabytes_a_second(side: Ours) -> float:
    return side.steady_decode(DECODE) * decode_bytes(side.llm.plan) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=host_facts().cores)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()

    def row(label: str, target: float, *sides: partial[float]) -> None:
        print_row(label, in_turns(*sides, given.rounds), f"{target}x")

    def long_beside_short(label: str, side: Ours) -> None:
        lengths = (partial(side.prefill, length) for length in (LONG, SHORT))
        row(f"{label}: prefill of {LONG:,} beside {SHORT}, tokens/s", 0.7, *lengths)

    with tempfile.TemporaryDirectory() as folder:
        config = CONFIG | LARGER | {"max_position_embeddings": 2 * LONG}
        Path(folder, "config.json").write_text(json.dumps(config))
        options = {"load_format": "dummy", "kv_cache_memory_bytes": 1 << 30}
        load = partial(Ours, folder, given.threads, **options)
        floats, int8 = load(None), load("w8a8")
        print_head(host_facts().name, "workload", "first", "second", "ratio (range)", "target")
        for label, target, rate in (
            (f"prefill of {SHORT}, tokens/s", 0.4, partial(Ours.prefill, length=SHORT)),
            ("decode, GB/s", 1.0, gigabytes_a_second),
        ):
            row(
                f"bfloat16 beside W8A8: {label}", target, partial(rate, floats), partial(rate, int8)
            )
        long_beside_short("W8A8", int8)
        if variant := bfloat16_variants().get(usable_isas()[0]):
            os.environ[ISA_VARIABLE] = variant
            long_beside_short(f"W8A8 with {variant}", load("w8a8"))


if __name__ == "__main__":
    main()
