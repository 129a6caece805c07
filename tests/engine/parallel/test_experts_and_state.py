"""Recurrent layers and experts, split among ranks."""

import pytest
import torch

from hexinfer import LLM, HexinferError, SamplingParams
from hexinfer.domain.model.groups import GroupFormat, Offsets, Subscales
from hexinfer.domain.model.quantization.schemes import Encoded, Quantization
from hexinfer.domain.model.spec import LinearSpec, Split
from hexinfer.domain.planning.sharding import Sharding
from hexinfer.models.loading.layers import as_floats
from hexinfer.models.loading.stored_experts import inner_share
from hexinfer.ports import Groups, Weight
from hexinfer.testing.oracles.transformers import TinyModel, tiny_config
from support.families import SETTINGS
from support.models import random_prompt
from support.ranks import threaded_llm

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
