"""Grouped-query attention, and which layers have a window."""

from collections.abc import Callable

from ...domain.checks import one_of
from ..config import Config
from ..graph.builder import Scope, Value
from ..rope.tables import QueryScale, Rope

FULL, SLIDING = "full_attention", "sliding_attention"


def qkv(
    scope: Scope, x: Value, config: Config, *, bias: bool = False
) -> tuple[Value, Value, Value]:
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    return (
        scope.linear("q_proj", x, queries, bias=bias),
        scope.linear("k_proj", x, keys, bias=bias),
        scope.linear("v_proj", x, keys, bias=bias),
    )


def attention(
    scope: Scope,
    x: Value,
    config: Config,
    rope: Rope,
    *,
    bias: bool = False,
    qkv_bias: bool = False,
    qk_norm: bool = False,
    window: int | None = None,
    scale: float | None = None,
    query_scale: QueryScale | None = None,
    sinks: bool = False,
) -> Value:
    """With `qkv_bias`, q, k and v alone have biases."""
    q, k, v = qkv(scope, x, config, bias=bias or qkv_bias)
    if qk_norm:
        q = scope.rms_norm("q_norm", q, config.eps, head_size=config.head_size)
        k = scope.rms_norm("k_norm", k, config.eps, head_size=config.head_size)
    mixed = scope.attend(
        q, k, v, rope, window=window, scale=scale, query_scale=query_scale, sinks=sinks
    )
    return scope.linear("o_proj", mixed, x.width, bias=bias and not qkv_bias)


def layer_types(config: Config, slides: Callable[[int], bool]) -> list[str]:
    """The config's own, and if it has none, by each layer's index."""
    if not config.has("layer_types"):
        return [SLIDING if slides(layer) else FULL for layer in range(config.depth)]
    if len(kinds := config.texts("layer_types")) != config.depth:
        raise config.refusal("layer_types", f"must name {config.depth} layers")
    return [one_of(f"{config.source}: layer_types", kind, (FULL, SLIDING)) for kind in kinds]


def window_of(config: Config, layer_type: str) -> int | None:
    return config.optional_count("sliding_window") if layer_type == SLIDING else None


def opt_in_windows(config: Config) -> list[int | None]:
    """Qwen's rule: only with `use_sliding_window`, and from `max_window_layers` on."""
    if not config.flag("use_sliding_window", False):
        return [None] * config.depth
    first = config.count("max_window_layers", low=0)
    return [window_of(config, kind) for kind in layer_types(config, lambda layer: layer >= first)]
