"""BERT, and XLM-RoBERTa, which counts its positions from after the padding token's."""

from functools import partial

import attrs

from ...domain.json_fields import Fields
from ...domain.model.pooling import PoolingType, Task, read_pooling
from ...ports import Activation
from ..config import Config
from ..graph.builder import Scope, Value, activate
from ..graph.nodes.encoder import POSITIONS
from ..layers.encoder import pool, ungated_activation, varlen_attention
from .architecture import TOKEN_TYPES, TOKENS, PoolingArchitecture

_DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}
_BERT_HEAD = ("pooler.dense", "classifier")
_ROBERTA_HEAD = ("classifier.dense", "classifier.out_proj")
_UNUSED = ("pooler", "cls", "classifier", "embeddings.position_ids", "embeddings.token_type_ids")


def forward(model: Scope, config: Config, head: tuple[str, str] | None) -> Value:
    width, eps = config.hidden_size, config.number("layer_norm_eps", zero=True)
    act = ungated_activation(config, "gelu")

    def closed(scope: Scope, branch: Value, x: Value) -> Value:
        return scope.layer_norm(
            "LayerNorm", scope.linear("dense", branch, width, bias=True) + x, eps
        )

    embeddings = model / "embeddings"
    x = embeddings.table("word_embeddings", config.vocab_size, width, by=TOKENS)
    for name, rows, by in (
        ("token_type_embeddings", "type_vocab_size", TOKEN_TYPES),
        ("position_embeddings", "max_position_embeddings", POSITIONS),
    ):
        x += embeddings.table(name, config.count(rows), width, by=by)
    x = embeddings.layer_norm("LayerNorm", x, eps)
    for layer in (model / "encoder").layers(config.depth, "layer"):
        project = partial((layer / "attention.self").linear, x=x, outputs=width, bias=True)
        q, k, v = project("query"), project("key"), project("value")
        x = closed(layer / "attention.output", varlen_attention(q, k, v, width // config.heads), x)
        inner = layer.linear("intermediate.dense", x, config.intermediate_size, bias=True)
        x = closed(layer / "output", activate(inner, act), x)
    x = pool(x)
    if head is None:
        return x
    x = activate(model.linear(head[0], x, width, bias=True), Activation.TANH)
    return model.linear(head[1], x, 1, bias=True)


def bert(given: Fields, task: Task, settings: Fields) -> PoolingArchitecture:
    config, roberta = Config(given, _DEFAULTS), given.raw("model_type") != "bert"
    config.choice("position_embedding_type", ("absolute",), "absolute")
    for key in ("is_decoder", "add_cross_attention", "is_causal"):
        if config.flag(key, False):
            raise config.refusal(key, "must be false: the model runs only as an encoder")
    if config.hidden_size % config.heads:
        raise config.refusal("num_attention_heads", "must divide hidden_size")
    positions, head = config.count("max_position_embeddings"), None
    padding = config.count("pad_token_id", 1, low=0) if roberta else None
    if padding is not None and (positions := positions - padding - 1) < 1:
        raise config.refusal("pad_token_id", "must lie well below max_position_embeddings")
    if task is Task.CLASSIFY:
        head = _ROBERTA_HEAD if roberta else _BERT_HEAD
    usual = PoolingType.CLS if head else PoolingType.MEAN
    pooling = attrs.evolve(
        read_pooling(settings, task, usual, config.hidden_size),
        padding_id=padding,
        token_types=config.count("type_vocab_size"),
    )
    return PoolingArchitecture(
        config,
        partial(forward, config=config, head=head),
        pooling,
        max_positions=positions,
        roots=("model.", "bert.", "roberta."),
        unused=_UNUSED,
    )
