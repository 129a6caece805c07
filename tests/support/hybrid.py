"""A tiny Qwen3.5, whose chat template drops earlier reasoning as the real one does."""

from tokenizers import AddedToken, Tokenizer

from hexinfer import EngineOptions
from hexinfer.testing.oracles.transformers import TinyModel, tiny_config
from hexinfer.wiring import plan_model

from .families import DELTA
from .models import save_byte_tokenizer

# Two ranks can share it, and its state takes a few blocks of 16 tokens.
SHAPE = DELTA | {
    "num_hidden_layers": 3,
    "layer_types": [*DELTA["layer_types"], "linear_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def save_hybrid_model(folder, context=512):
    settings = SHAPE | {"max_position_embeddings": context}
    TinyModel(tiny_config("qwen3_5_text", settings), folder).save(folder)
    save_byte_tokenizer(folder, chat_template=TEMPLATE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken("<think>"), AddedToken("</think>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def room_for(model, states, **options):
    """Options with the cache for one context, and for so many more states."""
    plan = plan_model(model, EngineOptions(**options))
    cache = plan.cache_groups
    blocks = cache.blocks_for(plan.max_model_len) + states * cache.slot_blocks
    return options | {"kv_cache_memory_bytes": blocks * cache.block_bytes}
