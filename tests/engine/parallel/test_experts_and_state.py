"""Recurrent layers and experts, split among ranks."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, HexinferError, SamplingParams
from hexinfer.domain.model.groups import GroupFormat, Offsets, Subscales
from hexinfer.domain.model.quantization.schemes import Encoded, Quantization
from hexinfer.domain.model.spec import LinearSpec, Split
from hexinfer.domain.planning.sharding import Sharding
from hexinfer.models.loading.layers import as_floats
from hexinfer.models.loading.stored_experts import inner_share
from hexinfer.ports import Groups, Weight
from hexinfer.testing.oracles.transformers import TinyModel, tiny_config
from support import lora
from support.families import SETTINGS
from support.gguf_files import qwen3_5, write_gguf
from support.hybrid import save_hybrid_model
from support.models import edit_json, oracle_logprobs, random_prompt
from support.ranks import assert_as_one_rank, threaded_llm

PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0, prompt_logprobs=0)
PROMPT = random_prompt(40)
Q4_K = GroupFormat(bits=4, block=256, subscales=Subscales.INT8, offsets=Offsets.MINIMUMS)
# Ranks take whole pieces of a convolution's state, which have up to 128 channels.
DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
WIDER = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA,
    "lfm2": {"hidden_size": 256},
    "nemotron_h": {"mamba_head_dim": 32, "ssm_state_size": 32},
}


def scores(llm, others=()):
    *_, result = llm.generate([*others, PROMPT], PARAMS, use_tqdm=False)
    steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return [found.logprob for step in steps for found in step.values()]


def at_sizes_1_and_2(folder, model_type, settings=None, **options):
    settings = settings or WIDER.get(model_type, {})
    config = tiny_config(model_type, SETTINGS[model_type] | settings)
    model = TinyModel(config, folder).save(folder)
    options |= {"max_num_seqs": 4, "max_model_len": 64, "enable_prefix_caching": False}
    with LLM(model, threads=1, **options) as one, threaded_llm(model, 2, **options) as two:
        found = scores(two)
        assert scores(two, [random_prompt(9), random_prompt(30)]) == found
        return scores(one), found


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2"])
def test_recurrent_layers_keep_size_1s_bits(tmp_path, model_type):
    expected, found = at_sizes_1_and_2(tmp_path, model_type)
    assert found == expected


def test_so_do_the_tiled_value_heads_of_a_gguf_file(tmp_path):
    model = write_gguf(tmp_path / "m.gguf", *qwen3_5())
    assert_as_one_rank(model, 2, [{"prompt_token_ids": [*range(3, 24)]}], PARAMS, max_model_len=64)


def save_tiled(folder, model):
    """The hybrid of 2 key heads and 4 value heads, with those in a GGUF file's order."""
    shutil.copytree(model, folder)
    edit_json(folder / "config.json", gguf_tiled_value_heads=True)
    tensors = load_file(model / "model.safetensors")
    for name, tensor in tensors.items():
        if "linear_attn" in name and ".norm." not in name:
            values = tensor.T if "out_proj" in name else tensor
            values = values[128:] if "qkv" in name or "conv1d" in name else values
            values.copy_(values.unflatten(0, (4, -1))[[0, 2, 1, 3]].flatten(0, 1))
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_an_adapter_follows_tiled_value_heads_on_one_rank_or_two(tmp_path, tmp_path_factory):
    model = save_hybrid_model(tmp_path_factory.mktemp("base"))
    adapter = lora.save_adapter(tmp_path / "adapter", model, only="linear_attn")
    tiled, options = save_tiled(tmp_path / "tiled", model), {"enable_lora": True}
    with LLM(tiled, threads=1, **options) as one, threaded_llm(tiled, 2, **options) as two:
        [result] = one.generate([PROMPT], lora.GREEDY, lora_request=adapter, use_tqdm=False)
        assert lora.answers(two, [PROMPT], adapter) == lora.answers(one, [PROMPT], adapter)
    merged = lora.save_merged(tmp_path / "merged", model, adapter)
    assert lora.worst_error(result, lambda tokens: oracle_logprobs(merged, tokens)) < 1e-3


@pytest.mark.parametrize("model_type", ["nemotron_h", "gpt_oss", "gemma4"])
def test_experts_differ_from_size_1_only_by_rounding(tmp_path, model_type):
    expected, found = at_sizes_1_and_2(tmp_path, model_type)
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gpt_oss", "deepseek_v3"])
def test_so_do_whole_experts_on_each_rank(tmp_path, caplog, model_type):
    expected, found = at_sizes_1_and_2(tmp_path, model_type, enable_expert_parallel=True)
    assert found == pytest.approx(expected, abs=1e-4)
    assert "does not use" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("youtu", {"q_lora_rank": None}), ("deepseek_v32", {"first_k_dense_replace": 2})],
)
def test_latent_attention_keeps_size_1s_bits(tmp_path, model_type, settings):
    expected, found = at_sizes_1_and_2(tmp_path, model_type, settings)
    assert found == expected


def shares(inner, size):
    down = LinearSpec("down", 8, inner, split=Split(inputs=True, expert="down"))
    quantization = Quantization(name="gguf", layers={"down": Encoded(format=Q4_K)})
    return Sharding(size=size, quantization=quantization).shares(down)[1]


def test_experts_whose_blocks_cannot_be_shared_are_refused():
    with pytest.raises(HexinferError, match=r"768 inputs of down.* smaller --tensor-parallel-size"):
        shares(768, 4)


@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize(("inner", "lengths"), [(512, [128] * 4), (768, [512, 256])])
def test_the_shares_of_a_quantised_expert_add_up_to_it(inner, lengths, reordered):
    torch.manual_seed(0)
    scales, minimums = torch.rand(2, 8, inner // 256).half()
    subscales, subminimums = torch.randint(64, (2, 8, inner // 32), dtype=torch.uint8)
    groups = Groups(
        format=Q4_K,
        scales=scales,
        minimums=minimums,
        subscales=subscales,
        subminimums=subminimums,
        order=torch.randperm(inner).int() if reordered else None,
    )
    codes = torch.randint(16, (8, inner), dtype=torch.uint8)
    whole = Weight(values=torch.randn(inner, 3)), Weight(values=codes, groups=groups)

    def product(up, down):
        return as_floats(down).double() @ up.values.double()

    runs = shares(inner, len(lengths))
    assert list(map(len, runs)) == lengths
    total = sum(product(*inner_share(whole, run)) for run in runs)
    torch.testing.assert_close(total, product(*whole))
