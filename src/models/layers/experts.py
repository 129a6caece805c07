"""Reading a mixture of experts from a config, and the layer that has shared experts beside it."""

from collections.abc import Sequence

import attrs

from ...domain.checks import whole_number
from ...domain.model.experts import ClampedGate, ExpertsSpec
from ..config import Config
from ..graph.builder import Scope, Value, silu
from .mlp import gated_mlp

# Planning lists every expert's layers. DeepSeek V3 has 15,616 experts in all.
_MOST_EXPERTS = 1 << 17


def read_experts(
    config: Config,
    count_keys: Sequence[str],
    inner_key: str = "moe_intermediate_size",
    *,
    sigmoid: bool = False,
    normalized: bool,
    clamp: ClampedGate | None = None,
    gelu: bool = False,
    chosen_key: str = "num_experts_per_tok",
) -> ExpertsSpec:
    """The first of `count_keys` that the config has overrules the others, as in transformers."""
    if clamp is None and not gelu:
        config.choice("hidden_act", ("silu", "swish"), "silu")
    key = next((key for key in count_keys if config.has(key)), count_keys[-1])
    most = _MOST_EXPERTS // config.depth
    return ExpertsSpec(
        count=whole_number(f"{config.source}: {key}", config.count(key), 1, most),
        chosen=config.count(chosen_key),
        width=config.hidden_size,
        inner=config.count(inner_key),
        sigmoid=sigmoid,
        normalized=normalized,
        clamp=clamp,
        gelu=gelu,
    )


def read_grouped_experts(config: Config, aliases: Sequence[str], gate: str) -> ExpertsSpec:
    """DeepSeek's rule, where a token first chooses among groups of experts."""
    sigmoid = config.choice("scoring_func", (gate,), gate) == "sigmoid"
    # transformers' V2 never normalises, and no V2 checkpoint asks it to.
    normalized = sigmoid and config.flag("norm_topk_prob", False)
    keys = (*aliases, "n_routed_experts")
    spec = read_experts(config, keys, sigmoid=sigmoid, normalized=normalized)
    methods = ("greedy", "group_limited_greedy")
    grouped = sigmoid or config.choice("topk_method", methods, "greedy") != "greedy"
    groups = config.count("n_group", 1) if grouped else 1
    return attrs.evolve(
        spec,
        groups=groups,
        chosen_groups=config.count("topk_group") if groups > 1 else 1,
        group_leaders=2 if sigmoid and groups > 1 else 1,
        scale=config.number("routed_scaling_factor", 1),
    )


def sparse_layers(config: Config, default: Sequence[bool]) -> Sequence[bool]:
    """Which layers route, by `mlp_layer_types` if the config has them."""
    if not (kinds := config.texts("mlp_layer_types")):
        return default
    if len(kinds) != config.depth or set(kinds) - {"dense", "sparse"}:
        raise config.refusal("mlp_layer_types", f"must call {config.depth} layers dense or sparse")
    return [kind == "sparse" for kind in kinds]


def add_experts(
    x: Value, scope: Scope, h: Value, config: Config, spec: ExpertsSpec, *, bias: bool = False
) -> Value:
    """`x`, plus the routed experts of `h` and its `n_shared_experts`."""
    if shared := config.count("n_shared_experts", 0, low=0):
        common = gated_mlp(scope / "shared_experts", h, shared * spec.inner, silu, bias=bias)
        return x + common + scope.experts(h, spec)  # the experts can then add in place
    (scope / "shared_experts").skip()  # transformers saves them, empty
    return x + scope.experts(h, spec)
