"""Multi-head latent attention (MLA), with or without the indexer that makes it sparse."""

import math

from ...domain.model.latent import IndexerSpec, LatentSpec
from ..config import Config
from ..graph.builder import Scope, Value
from ..rope.settings import latent_score_gain, rope_parameters
from ..rope.tables import Rope

# The norms inside attention do not follow `rms_norm_eps`.
_INNER_EPS = 1e-6


def read_latent(config: Config, *, interleaved: bool, indexed: bool) -> LatentSpec:
    plain, rotary = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    indexer = None
    if indexed:
        sizes = (("index_n_heads", 64), ("index_head_dim", 128), ("index_topk", 2048))
        indexer = IndexerSpec(*(config.count(key, default) for key, default in sizes))
    if rotary % 2 or (indexer and rotary > indexer.head_size):
        raise config.refusal(
            "qk_rope_head_dim", "must be even, and at most an indexer's index_head_dim"
        )
    return LatentSpec(
        heads=config.heads,
        latent_size=config.count("kv_lora_rank"),
        rotary_size=rotary,
        key_size=plain,
        value_size=config.count("v_head_dim"),
        interleaved=interleaved,
        indexer=indexer,
        scale=latent_score_gain(rope_parameters(config)) / math.sqrt(plain + rotary),
    )


def latent_attention(scope: Scope, x: Value, config: Config, spec: LatentSpec, rope: Rope) -> Value:
    bias, queries = config.flag("attention_bias", False), spec.heads * spec.query_size
    index: list[Value] = []
    if spec.indexer or config.has("q_lora_rank"):
        low_rank = scope.linear("q_a_proj", x, config.count("q_lora_rank"), bias=bias)
        low_rank = scope.rms_norm("q_a_layernorm", low_rank, _INNER_EPS)
        q = scope.linear("q_b_proj", low_rank, queries)
    else:
        q = scope.linear("q_proj", x, queries)
    compressed = scope.linear("kv_a_proj_with_mqa", x, spec.head_size, bias=bias)
    if indexer := spec.indexer:
        index = [
            scope.linear("indexer.wq_b", low_rank, indexer.heads * indexer.head_size),
            scope.linear("indexer.wk", x, indexer.head_size),
            scope.linear("indexer.weights_proj", x, indexer.heads),
        ]
    mixed = scope.attend_latent(q, compressed, spec, rope, _INNER_EPS, index)
    return scope.linear("o_proj", mixed, x.width, bias=bias)
