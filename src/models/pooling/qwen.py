"""Qwen3-Embedding and Qwen3-Reranker: Qwen3's layers with no cache, read at the last token."""

from collections.abc import Callable

import attrs

from ...domain.errors import HexinferError
from ...domain.json_fields import Fields
from ...domain.model.pooling import PoolingType, Task, read_pooling
from ...domain.model.spec import LinearSpec
from ...ports import Tokenizer
from ..architecture import refuse_other_models
from ..config import Config
from ..families.qwen import QWEN3
from ..graph.builder import Scope, Value
from ..graph.nodes.linear import Linear
from ..layers.attention import qkv
from ..layers.encoder import pool, rotate, varlen_attention
from ..layers.mlp import activation, gated_mlp
from ..rope.settings import read_rope
from .architecture import TOKENS, PoolingArchitecture

LoadTokenizer = Callable[[], Tokenizer | None]
_FROM_TOKENS = "classifier_from_token"
YES_AND_NO = {"0": "yes", "1": "no"}
"""The labels of a head that holds just those two rows of the language model's."""


def encode(model: Scope, config: Config) -> Value:
    rope, act, eps, size = read_rope(config), activation(config), config.eps, config.head_size
    bias = config.flag("attention_bias", False)
    x = model.table("embed_tokens", config.vocab_size, config.hidden_size, by=TOKENS)
    for layer in model.layers(config.depth):
        heads = layer / "self_attn"
        q, k, v = qkv(heads, layer.rms_norm("input_layernorm", x, eps), config, bias=bias)
        q = rotate(heads.rms_norm("q_norm", q, eps, head_size=size), size, rope)
        k = rotate(heads.rms_norm("k_norm", k, eps, head_size=size), size, rope)
        x += heads.linear(
            "o_proj", varlen_attention(q, k, v, size, causal=True), x.width, bias=bias
        )
        normed = layer.rms_norm("post_attention_layernorm", x, eps)
        x += gated_mlp(layer / "mlp", normed, config.intermediate_size, act)
    return pool(model.rms_norm("norm", x, eps))


def score(model: Scope, x: Value, config: Config, tokenizer: LoadTokenizer) -> Value:
    """A classifier's one logit, or else by how much the model prefers "yes" to "no"."""

    def logit(layer: str, row: int, rows: int) -> Value:
        spec = LinearSpec(layer, 1, x.width, stacked=(row, rows))
        return x.trace.add(Linear(inputs=[x.node], width=1, spec=spec))

    if config.raw("id2label") == YES_AND_NO:
        layer, rows, answers = "model.score", 2, [1, 0]
    elif has_classifier(config):
        return model.linear("score", x, 1)
    else:
        layer = "model.embed_tokens" if config.flag("tie_word_embeddings", False) else "lm_head"
        rows, listed = config.vocab_size, config.get(_FROM_TOKENS) or ["no", "yes"]
        if not isinstance(listed, list) or len(listed) > 2:
            raise config.refusal(_FROM_TOKENS, 'must list one or two tokens, as in ["no", "yes"]')
        ids = (_token_id(tokenizer(), each) if isinstance(each, str) else each for each in listed)
        answers = [each for each in ids if type(each) is int and 0 <= each < rows]
        if len(answers) < len(listed):
            raise config.refusal(_FROM_TOKENS, f"must list some of the model's {rows} tokens")
    *no, yes = (logit(layer, row, rows) for row in answers)
    return yes + no[0] * -1 if no else yes


def _token_id(tokenizer: Tokenizer | None, text: str) -> int | None:
    ids = tokenizer.encode(text, add_special_tokens=False) if tokenizer else []
    return ids[0] if len(ids) == 1 else None


def has_classifier(config: Fields) -> bool:
    names = config.texts("architectures")
    return "Qwen3ForSequenceClassification" in names and not config.has(_FROM_TOKENS)


def qwen3(
    given: Fields, task: Task, settings: Fields, tokenizer: LoadTokenizer
) -> PoolingArchitecture:
    config = Config(given, QWEN3.defaults)
    refuse_other_models(config)
    if any(QWEN3.windows(config)):
        raise HexinferError(f"{config.source}: a pooling model cannot use_sliding_window.")

    def forward(model: Scope) -> Value:
        x = encode(model, config)
        return score(model, x, config, tokenizer) if task is Task.CLASSIFY else x

    pooling = read_pooling(settings, task, PoolingType.LAST, config.hidden_size)
    return PoolingArchitecture(
        config,
        forward,
        attrs.evolve(pooling, causal=True),
        max_positions=read_rope(config).max_positions,
        unused=("score",),
    )
