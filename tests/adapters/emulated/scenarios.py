"""Generations whose log-probabilities must have the same bits on Arm and RISC-V as on x86.

Run as a program, on x86, it writes the tiny models and what each scenario gives there.
"""

import json
from pathlib import Path

import torch

from hexinfer import LLM, SamplingParams
from support.models import SMOLLM_135M, random_prompt, save_tiny_model

ROOT = Path(__file__).resolve().parents[3]
RECORDS = ROOT / ".cache/cross/x86"
_FLOAT, _WRITTEN = RECORDS / "tiny", ROOT / "tests/data/llmcompressor"
_DEEP, _QUANTIZED = RECORDS / "deep", ROOT / "tests/data/quantized"
_GGUF = ROOT / "tests/data/gguf"
_AT_LOAD = {"quantization": "w8a8"}

TINY = {
    "bfloat16": (_FLOAT, {}),
    "float16": (_FLOAT, {"dtype": "float16"}),
    "float32": (_FLOAT, {"dtype": "float32"}),
    "w8a8": (_FLOAT, _AT_LOAD),
    "w8a8-fp8-kv": (_FLOAT, _AT_LOAD | {"kv_cache_dtype": "fp8"}),
    "w8a8-int8-kv": (_FLOAT, _AT_LOAD | {"kv_cache_dtype": "int8_per_token_head"}),
    "w4a8": (_FLOAT, {"quantization": "w4a8"}),
    "awq": (_QUANTIZED / "awq", {}),
    "fp8-block": (_QUANTIZED / "fp8-block", {}),
    "gemma2": (RECORDS / "gemma2", {}),
    "experts-and-mla": (_GGUF / "deepseek_v3.gguf", {"quantization": "w8a8"}),
    "mxfp4-experts": (_GGUF / "gpt_oss-mxfp4.gguf", {}),
    "delta-rule": (_GGUF / "qwen3_5_text.gguf", {}),
    "turboquant-4bit": (_DEEP, {"kv_cache_dtype": "turboquant_4bit_nc"}),
    "turboquant-k3v4": (_DEEP, {"kv_cache_dtype": "turboquant_k3v4_nc"}),
    "dynamic-symmetric": (_WRITTEN / "dynamic-symmetric", {}),
    "dynamic-asymmetric": (_WRITTEN / "dynamic-asymmetric", {"quantize_lm_head": True}),
    "static-symmetric": (_WRITTEN / "static-symmetric", {"quantize_lm_head": True}),
    "static-asymmetric": (_WRITTEN / "static-asymmetric", {}),
}
REAL = {"smollm": (RECORDS / "smollm", _AT_LOAD)}


def generate(name, **more_options):
    model, options = (TINY | REAL)[name]
    if name in REAL:
        prompt = "The capital of France is"
        params = SamplingParams(temperature=0, max_tokens=6, logprobs=5)
    else:
        # The float model's prompt crosses attention's segments of 128.
        prompt = random_prompt(133) if model == _FLOAT else random_prompt(23, vocabulary=24)
        params = SamplingParams(
            max_tokens=4, ignore_eos=True, seed=1, top_p=0.9, top_k=50, logprobs=5
        )
    limits = {"max_model_len": 160, "max_num_seqs": 1, "kv_cache_memory_bytes": 16 << 20}
    with LLM(model, **limits, **options, **more_options) as llm:
        answer = llm.generate([prompt], params)[0].outputs[0]
    return {
        "text": answer.text,
        "tokens": list(answer.token_ids),
        "logprobs": [
            {str(token): each.logprob.hex() for token, each in step.items()}
            for step in answer.logprobs
        ],
    }


def on_x86(name):
    return json.loads((RECORDS / f"{name}.json").read_text())


def record():
    from huggingface_hub import snapshot_download

    window = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
    save_tiny_model(_FLOAT, "qwen3", dtype=torch.bfloat16, head_dim=40, **window)
    narrow = {"hidden_size": 32, "intermediate_size": 32}
    save_tiny_model(_DEEP, num_hidden_layers=6, head_dim=40, **narrow)
    caps = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}
    save_tiny_model(RECORDS / "gemma2", "gemma2", head_dim=16, **narrow, **caps)
    link = RECORDS / "smollm"
    link.unlink(missing_ok=True)
    link.symlink_to(snapshot_download(SMOLLM_135M, allow_patterns=["*.json", "*.safetensors"]))
    for name in TINY | REAL:
        (RECORDS / f"{name}.json").write_text(json.dumps(generate(name, device="cpu_x86")))


if __name__ == "__main__":
    record()
