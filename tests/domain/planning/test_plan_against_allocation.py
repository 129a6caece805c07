"""On a CPU, the plan made from config.json holds for what the engine then allocates."""

import json
import subprocess
import sys

import pytest

from hexinfer import LLM, EngineOptions
from hexinfer.adapters.shared.torch_device import TorchDevice
from hexinfer.engine.runner import cache
from hexinfer.wiring import plan_model

# SmolLM2-135M's widths, with fewer layers and words.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 8192,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
FULL_RUN = """
import json, re, sys
from hexinfer import LLM, SamplingParams

def resident(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

llm = LLM(sys.argv[1], **json.loads(sys.argv[2]))
plan, idle = llm.plan, resident("VmRSS")
count, length = plan.limits.sequences, plan.max_model_len
prompts = [{"prompt_token_ids": [first] * (length - count)} for first in range(count)]
for prompt in prompts:
    llm.engine.add(llm.engine.prepare(prompt, SamplingParams(max_tokens=count, ignore_eos=True)))
most = 0
while llm.engine.unfinished:
    llm.engine.step()
    most = max(most, llm.engine.stats().used_blocks * plan.block_size)
print(json.dumps(plan.as_json() | {"idle": idle, "peak": resident("VmHWM"), "most": most}))
"""


def saved(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {}),
        ({"tie_word_embeddings": False}, {"dtype": "float32", "kv_cache_dtype": "fp8"}),
        ({}, {"quantization": "w8a8", "kv_cache_dtype": "int8_per_token_head"}),
        ({}, {"quantize_lm_head": True, "block_size": 48}),
        ({}, {"linear_backend": "onednn"}),
        ({}, {"linear_backend": "onednn", "quantization": "w8a8"}),
        ({}, {"device": "reference"}),
        ({}, {"device": "reference", "quantization": "w8a8", "kv_cache_layout": "HND"}),
    ],
    ids=str,
)
def test_weights_and_kv_bytes_are_within_2_percent(tmp_path, monkeypatch, changes, options):
    planes, allocate = [], cache.allocate_planes

    def record(device, *arguments):
        assert isinstance(device, TorchDevice)
        planes.append(allocate(device, *arguments))
        return planes[-1]

    monkeypatch.setattr(cache, "allocate_planes", record)
    options = {"device": "cpu", "load_format": "dummy", **options}
    planned = plan_model(saved(tmp_path, **changes), EngineOptions(**options)).memory
    with LLM(tmp_path, **options) as llm:
        loaded = llm.plan.memory.footprint
    assert planned.footprint.measured == set() and loaded.measured == {"weights"}
    assert planned.footprint.weights == pytest.approx(loaded.weights, rel=0.02)
    allocated = sum(t.untyped_storage().nbytes() for layer in planes for t in layer.values())
    assert planned.kv_cache == allocated


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_full_length_full_batch_run_stays_inside_the_budget(tmp_path):
    # Wide keys and values, so that the cache is a large share of the budget at little work.
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 8, "head_dim": 256}
    folder = saved(tmp_path, **shape, num_attention_heads=8, num_key_value_heads=8)
    options = {"device": "cpu", "load_format": "dummy", "kv_cache_dtype": "float32", "threads": 2}
    options |= {"max_num_seqs": 16, "max_model_len": 128}
    command = [sys.executable, "-c", FULL_RUN, folder, json.dumps(options)]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    memory = found["memory"]
    assert found["most"] == found["kv_tokens"] == 16 * 128
    terms = ("weights", "activations", "overhead", "graphs", "kv_cache")
    assert found["peak"] <= sum(memory[term] for term in terms) <= memory["requested"]
    # The cache's pages were touched only as they were used.
    assert found["peak"] - found["idle"] >= 0.95 * memory["kv_cache"]
