"""Time to the first token beside `import torch`, and peak memory, each in a fresh process.

    python benchmarks/startup.py [--large]

--large also writes a 6.4 GB checkpoint of Llama-3.2-3B's shape to a temporary folder, and loads it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 1 << 20
IMPORT_TORCH = [sys.executable, "-c", "import torch; print(1)"]
LLAMA_3B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
WRITE_RANDOM_WEIGHTS = """
import sys, torch, transformers
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(sys.argv[1]))
rows = torch.randn(8192).mul(0.02).bfloat16()
shapes = {name: each.shape for name, each in model.named_parameters()}
tensors = {name: rows[: shape[-1]].expand(shape).clone() for name, shape in shapes.items()}
import safetensors.torch
safetensors.torch.save_file(tensors, sys.argv[1] + "/model.safetensors")
"""
LOAD = """
import sys
from hexinfer import LLM, SamplingParams
llm = LLM(sys.argv[1], device="cpu", quantization=sys.argv[2] or None)
llm.generate({"prompt_token_ids": [1, 2, 3]}, SamplingParams(max_tokens=2))
print(llm.plan.memory.footprint.weights)
"""


def watch(command: list[str]) -> tuple[float, int, bytes]:
    """Seconds to its first byte of output, its peak resident bytes, and its output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read(1)
        seconds = time.perf_counter() - start
        output += process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return seconds, usage.ru_maxrss << 10, output


def small_model(rounds: int) -> None:
    prompt = "Summarise this. " + "The ferry left the harbour a little after six. " * 48
    for label, flags in (("W8A8", ["--quantization", "w8a8"]), ("bfloat16", [])):
        ours = [
            sys.executable,
            "-m",
            "hexinfer",
            "generate",
            MODEL,
            "--chat",
            "--device",
            "cpu",
            *flags,
        ]
        pairs = [(watch([*ours, "Hello"])[0], watch(IMPORT_TORCH)[0]) for _ in range(rounds)]
        extra = statistics.median(first - torch for first, torch in pairs)
        torch_seconds = statistics.median(torch for _, torch in pairs)
        print(f"135M {label}: first token {extra:.2f} s after import torch's {torch_seconds:.2f} s")
        print(
            f"135M {label}: peak {watch([*ours, prompt])[1] / MIB:.0f} MiB with a 500-token prompt"
        )


def large_model() -> None:
    torch_peak = watch(IMPORT_TORCH)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_3B))
        subprocess.run([sys.executable, "-c", WRITE_RANDOM_WEIGHTS, folder], check=True)
        for quantization in ("w8a8", ""):
            _, peak, weights = watch([sys.executable, "-c", LOAD, folder, quantization])
            print(
                f"3B {quantization or 'bfloat16'}: peak {peak / MIB:.0f} MiB, of which torch "
                f"{torch_peak / MIB:.0f}; the rest is {(peak - torch_peak) / int(weights):.2f}x "
                f"its {int(weights) / MIB:.0f} MiB of weights"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    small_model(arguments.rounds)
    if arguments.large:
        large_model()
