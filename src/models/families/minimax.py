"""MiniMax-M2: Mixtral with a sigmoid router, partial rotation, and norms over all of q and k."""

import attrs

from ...domain.json_fields import Fields
from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value
from ..layers.attention import qkv
from ..layers.experts import read_experts
from ..rope.settings import read_rope
from . import mixtral

DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 196_608,
    "rope_theta": 5e6,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}
NAMES = attrs.evolve(mixtral.NAMES, bias="e_score_correction_bias")


@family("minimax_m2", "MiniMaxM2ForCausalLM", DEFAULTS)
def minimax_m2(model: Scope, config: Config) -> Value:
    if config.has("rotary_dim"):
        share = config.count("rotary_dim") / config.head_size
        config = Config(Fields(config, config.source), {"partial_rotary_factor": share})
    rope, eps = read_rope(config, partial=True), config.eps
    experts = read_experts(
        config, mixtral.COUNT_KEYS, "intermediate_size", sigmoid=True, normalized=True
    )

    def attend(scope: Scope, x: Value) -> Value:
        q, k, v = qkv(scope, x, config)
        q, k = scope.rms_norm("q_norm", q, eps), scope.rms_norm("k_norm", k, eps)
        return scope.linear("o_proj", scope.attend(q, k, v, rope), x.width)

    return mixtral.forward(model, config, attend, experts, NAMES)
