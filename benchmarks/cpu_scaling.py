"""A W8A8 model of Llama-3.2-1B's shape: on more and more threads, and then on each ISA.

    python benchmarks/cpu_scaling.py [--threads 1 2 4 8 16] [--isas amx avx2]

The weights are random, so it needs no network. Decoding is set beside the memory bandwidth, which
read_bandwidth.cpp measures on as many threads and as many bytes; that needs a C++ compiler with
OpenMP. Rates are in tokens a second, and prefill is of 512 tokens.
"""

import argparse
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

from hexinfer import LLM
from hexinfer.adapters.shared.host import host_facts
from hexinfer.adapters.shared.native.adapter import ISA_VARIABLE, usable_isas
from hexinfer.cli.measure import Rates, Workload, measure_rates
from hexinfer.domain.planning.decode_speed import decode_bytes

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}
OPTIONS = {
    "load_format": "dummy",
    "quantization": "w8a8",
    "device": "cpu",
    "kv_cache_memory_bytes": 128 << 20,
}
COMPARED_ISAS = ("amx", "avx512_vnni", "avx_vnni", "avx2")


def parse_arguments() -> argparse.Namespace:
    cores, usable = host_facts().cores, usable_isas()
    counts = sorted({cores, *(1 << power for power in range(cores.bit_length()))})
    isas = [isa for isa in usable if isa in (usable[0], *COMPARED_ISAS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=counts)
    parser.add_argument(
        "--isas", nargs="+", choices=usable, default=isas, help="the first one is scaled"
    )
    parser.add_argument("--linear-backend", default="auto")
    return parser.parse_args()


def build_reader(folder: Path) -> Path:
    source, program = Path(__file__).with_name("read_bandwidth.cpp"), folder / "read_bandwidth"
    compiler = os.environ.get("CXX", "c++")
    subprocess.run(
        [compiler, "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True
    )
    return program


def measure_model(model: Path, backend: str, isa: str, threads: int) -> tuple[Rates, int]:
    """The rates, and the bytes that a token reads. Few threads are slow, so they get less to do."""
    os.environ[ISA_VARIABLE] = isa
    new_tokens = min(32, 4 + 2 * threads)
    work = Workload(512, new_tokens, batch=16, batch_new_tokens=new_tokens // 2 + 1)
    with LLM(model, threads=threads, linear_backend=backend, **OPTIONS) as llm:
        return measure_rates(llm, work, repeats=3 if threads > 2 else 1), decode_bytes(llm.plan)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def main() -> None:
    arguments = parse_arguments()
    scaled, most_threads = arguments.isas[0], max(arguments.threads)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        reader = build_reader(folder)
        model = functools.cache(functools.partial(measure_model, folder, arguments.linear_backend))

        @functools.cache
        def bandwidth(threads: int, nbytes: int) -> float:
            return float(subprocess.check_output([reader, str(threads), str(nbytes)]))

        def cells(isa: str, threads: int) -> list[str]:
            rates, nbytes = model(isa, threads)
            limit = bandwidth(threads, nbytes)
            return [
                f"{limit / 1e9:.1f}",
                f"{rates.decode:.1f}",
                f"{rates.decode * nbytes / limit:.0%}",
                f"{rates.batch_decode:.0f}",
                f"{rates.prefill:.0f}",
            ]

        columns = ("memory, GB/s", "decode", "its share", "16 sequences", "prefill")
        print_head(f"{host_facts().name}, with {scaled}", "threads", *columns)
        for threads in arguments.threads:
            print_row(threads, *cells(scaled, threads))
        print_head(f"On {most_threads} threads", "ISA", *columns)
        for isa in arguments.isas:
            print_row(isa, *cells(isa, most_threads))


if __name__ == "__main__":
    main()
