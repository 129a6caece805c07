"""Tiny models saved by transformers, which is also the oracle for what they should compute."""

import json
import random
from pathlib import Path

import torch

SMOLLM_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
TINY_VOCABULARY = 320

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
}
_ROUTED = _LATENT | {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
}
LATENT_SHAPES = {
    "youtu": _LATENT,
    "deepseek_v2": _ROUTED,
    "deepseek_v3": _ROUTED,
    "glm4_moe_lite": {k: v for k, v in _ROUTED.items() if k != "first_k_dense_replace"},
    # With few heads, many scores are exactly 0, and transformers breaks such ties as it likes.
    "deepseek_v32": _ROUTED | {"index_n_heads": 20, "index_head_dim": 16, "index_topk": 24},
}


def save_tiny_model(
    folder, model_type="llama", *, dtype=torch.float32, shard="1GB", stacked=False, **settings
):
    """Its weights are large enough that a wrong mask or rotation changes the logits.

    With `stacked`, experts are saved as transformers holds them, and not as real checkpoints do.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {
        "vocab_size": TINY_VOCABULARY,
        "hidden_size": 96,
        "intermediate_size": 168,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": 256,
        "eos_token_id": 257,
        **LATENT_SHAPES.get(model_type, {}),
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name else 0, 0.15)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard, save_original_format=not stacked)
    return Path(folder)


def save_byte_tokenizer(folder, **config):
    """One token for each byte, then `<s>` (256), which it prepends, and `</s>` (257)."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 256)]
    )
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": CHAT_TEMPLATE,
    }
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(settings | config))


def edit_json(path, drop=(), **changes):
    values = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({k: v for k, v in values.items() if k not in drop}))


def random_prompt(length, seed=0, vocabulary=256):
    return {"prompt_token_ids": random.Random(seed).choices(range(vocabulary), k=length)}


def oracle_logprobs(model, token_ids, **options):
    """transformers' float32 log-probabilities after each token: [tokens, vocabulary]."""
    from transformers import AutoModelForCausalLM

    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **options)
    with torch.no_grad():
        return oracle(torch.tensor([token_ids])).logits[0].log_softmax(-1)
