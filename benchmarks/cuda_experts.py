"""Decoding with a mixture of experts, as a share of the GPU's measured bandwidth.

    python benchmarks/cuda_experts.py qwen|deepseek [--quantization w4a8]

The shapes are Qwen3-30B-A3B's and DeepSeek-V2-Lite's, with random weights. A step's bytes count
each chosen expert once, by the routes that the last layer really took.
"""

import argparse
import gc
import json
import statistics
import tempfile
from pathlib import Path

import torch
from cuda_model import CONFIG, bandwidth, new_prompts
from cuda_serving import BATCH, STEPS, generate, step_ms
from cuda_serving import SHAPES as SERVED

from hexinfer import LLM
from hexinfer.adapters.shared.triton.target import Target
from hexinfer.domain.planning.decode_speed import decode_bytes
from hexinfer.domain.planning.footprint import linear_bytes

SHAPES = {
    "deepseek": SERVED["moe"],
    "qwen": CONFIG
    | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
PROMPT = 32


def experts_read(llm: LLM, batch: int) -> float:
    [spec] = llm.plan.model.experts
    target = next(each for each in gc.get_objects() if type(each) is Target)
    routes = target.scratch("pair experts", (batch * spec.chosen,), torch.int32)

    def after(steps: int) -> int:
        generate(llm, new_prompts(batch, PROMPT), steps)
        return len(routes.unique())

    return statistics.mean(after(steps) for steps in (2, STEPS // 8, STEPS // 2))


def show_share(llm: LLM, batch: int, limit: float) -> None:
    plan, experts = llm.plan, experts_read(llm, batch)
    [spec] = plan.model.experts
    idle = (layer for layer in plan.model.linears if layer.idle)
    idle_bytes = sum(linear_bytes(layer, plan.dtype, plan.quantization) for layer in idle)
    weights = decode_bytes(plan) + idle_bytes * (experts - spec.chosen) / (spec.count - spec.chosen)
    cache = batch * (PROMPT + STEPS / 2) * plan.kv_bytes_per_token
    ms = step_ms(llm, batch)
    print(
        f"batch {batch}: {1000 * batch / ms:.0f} tokens/s, {experts:.0f} experts a layer, "
        f"{1000 * (weights + cache) / ms / limit:.1%} of {limit / 1e12:.2f} TB/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--quantization")
    arguments = parser.parse_args()
    limit = bandwidth()
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[arguments.shape]))
        limits = {"max_model_len": 1024, "max_num_seqs": BATCH, "kv_cache_memory_bytes": "2GiB"}
        llm = LLM(folder, load_format="dummy", quantization=arguments.quantization, **limits)
    for batch in (1, BATCH):
        show_share(llm, batch, limit)


if __name__ == "__main__":
    main()
