"""What is derived from a `forward`, and the forwards that are refused."""

import pytest
import torch

from hexinfer import LLM, HexinferError, SamplingParams
from hexinfer.domain import Fields
from hexinfer.models import Llama, attention, family, gated_mlp, qkv, read_rope, silu
from hexinfer.models.registry import built_in_families
from hexinfer.testing import FamilyContract
from support.models import random_prompt
from support.planning import LLAMA_8B


def steps(architecture):
    return [type(node).__name__ for node in architecture.graph.nodes]


def test_a_llama_layer_is_four_matmuls_and_attention_on_four_buffers():
    llama = Llama(Fields(LLAMA_8B, "config.json"))
    layer = ["Linear", "Attention", "Linear", "GatedLinear", "Linear"]
    assert steps(llama) == ["Embedding", *layer * 32, "Head"]
    assert llama.spec.activation_width == 4096 + 6144 + 4096 + 14_336
    assert llama.spec.ops == {"embed", "linear", "gated_linear"}


def test_gemmas_norms_after_a_block_add_the_residual_too():
    gemma = built_in_families()["gemma3_text"](Fields({"model_type": "gemma3_text"}, "config.json"))
    layer = ["Linear", "Attention", "Linear", "RMSNorm", "GatedLinear", "Linear", "RMSNorm"]
    assert steps(gemma) == ["Embedding", *layer * 26, "Head"]


def parallel_block(model, config):
    """Nothing in it is fused as in Llama: a norm that is also added, and values read twice."""
    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer in model.layers(config.depth):
        h = layer.rms_norm("input_layernorm", x, config.eps)
        mixed = attention(layer / "self_attn", h, config, read_rope(config))
        inner = gated_mlp(layer / "mlp", h, config.intermediate_size, silu)
        x = (
            layer.rms_norm("post_attention_layernorm", mixed, config.eps)
            + (h + inner * 0.5)
            + (x + x)
            + mixed
        )
    return model.head(model.rms_norm("norm", x, config.eps), config.vocab_size) / 3


def test_values_that_are_read_twice_are_not_overwritten(tiny_model):
    from transformers import AutoModelForCausalLM

    prompt, oracle = random_prompt(30), AutoModelForCausalLM.from_pretrained(tiny_model)
    ids = torch.tensor([prompt["prompt_token_ids"]])
    with torch.no_grad():
        x = oracle.model.embed_tokens(ids)
        rope = oracle.model.rotary_emb(x, torch.arange(30)[None])
        for layer in oracle.model.layers:
            h = layer.input_layernorm(x)
            mixed, _ = layer.self_attn(h, rope, None)
            x = layer.post_attention_layernorm(mixed) + h + layer.mlp(h) / 2 + 2 * x + mixed
        expected = (oracle.lm_head(oracle.model.norm(x)) / 3)[0].log_softmax(-1)
    ours = {"LlamaForCausalLM": family("mine", "Mine")(parallel_block)}
    with LLM(tiny_model, architectures=ours, max_num_batched_tokens=16) as llm:
        [result] = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=1))
    for step, row in zip(result.prompt_logprobs[1:], expected, strict=False):
        assert [each.logprob for each in step.values()] == pytest.approx(row[list(step)], abs=1e-4)


def with_block(block, ending=lambda logits: logits):
    def forward(model, config):
        x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
        q, k, v = qkv(model, x, config)
        return ending(model.head(block(model, q, k, v, read_rope(config)), config.vocab_size))

    return family("mine", "Mine")(forward)


def plain(model, *inputs):
    return model.attend(*inputs)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (with_block(lambda m, q, k, v, rope: m.attend(q, v, k, rope)), "of one input, in order"),
        (with_block(lambda m, q, *rest: m.attend(q, *rest) + q), "nothing else may read"),
        (with_block(lambda m, q, k, v, rope: q + k), "widths 4096 and 1024"),
        (with_block(lambda m, q, k, v, rope: silu(q) * k), "of one input and size"),
        (with_block(lambda m, q, k, v, rope: k * v), "factor must be"),
        (with_block(lambda m, q, *rest: q * None), "factor must be"),
        (with_block(lambda m, q, *rest: q + 1), "must be a Value, not int"),
        (with_block(lambda m, q, *rest: m.linear("o", silu(q), 8)), "layer that it gates"),
        (with_block(lambda m, *each: m.attend(*each, window=0)), "window of model"),
        (with_block(lambda m, *each: m.attend(*each, softcap=0)), "soft cap must be"),
        (with_block(lambda m, q, k, v, rope: m.attend(k, q, v, rope)), "must be equal"),
        (with_block(lambda m, q, *rest: q), "attend at least once"),
        (
            with_block(lambda m, *each: m.rms_norm("n", m.attend(*each), 1e-6, head_size=128)),
            "each head",
        ),
        (with_block(plain, lambda logits: logits + logits), "only scale and soft-cap"),
        (with_block(plain, lambda logits: None), "must return the logits"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_forward_that_the_ops_cannot_run_is_refused_from_the_config(forward, cause):
    with pytest.raises(HexinferError, match=cause):
        forward(Fields(LLAMA_8B, "config.json"))


@family("helium", "HeliumForCausalLM")
def helium(model, config):
    rope, eps = read_rope(config, interleaved=True), config.eps
    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer in model.layers(config.depth):
        x += attention(layer / "self_attn", layer.rms_norm("input_layernorm", x, eps), config, rope)
        h, mlp = layer.rms_norm("post_attention_layernorm", x, eps), layer / "mlp"
        gate, up = (mlp.linear(n, h, config.intermediate_size) for n in ("gate_proj", "up_proj"))
        x += 1 * mlp.linear("down_proj", up * silu(gate), x.width)
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)


def test_an_interleaved_rope_gives_transformers_logprobs(tmp_path, caplog):
    class Helium(FamilyContract):
        model_type, architectures = "helium", {"HeliumForCausalLM": helium}

    Helium().test_a_saved_checkpoint_gives_transformers_logprobs_and_tokens(tmp_path, caplog)
