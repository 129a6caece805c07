"""Changes to a config, one setting at a time. The fields come from transformers' own classes."""

from collections.abc import Iterator
from typing import NamedTuple

from ..oracles.transformers import Json, config_fields

_LEFT_OUT = object()
# They say how the file was saved, and the tests choose the dtype.
_BOOKKEEPING = ("architectures", "dtype", "transformers_version", "id2label", "label2id")
_NAMES = {
    "hidden_act": ("gelu_pytorch_tanh", "gelu"),
    "hidden_activation": ("silu", "gelu"),
    "topk_method": ("greedy", "group_limited_greedy"),
}
# transformers acts on these for some families or all, though they are no field of the config.
_UNDECLARED: Json = {
    "is_causal": False,
    "per_layer_config": {"1": {"rms_norm_eps": 0.5}},
    "attention_bias": True,
    "mlp_bias": True,
    "head_dim": 8,
    "sliding_window": 5,
    "partial_rotary_factor": 0.5,
    "num_experts": 8,
    "num_local_experts": 8,
    "final_logit_softcapping": 1.0,
}
_TRAINED = "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "factor": 4.0, _TRAINED: 16}
_LLAMA_3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


class Change(NamedTuple):
    names: tuple[str, ...]
    """A refusal must have one of them."""
    config: Json
    what: str


def config_changes(config: Json) -> Iterator[Change]:
    text = config.get("text_config")
    if not isinstance(text, dict):
        yield from _changes(config)
        return
    # Its language model has a contract of its own, so only what the wrapper may alter is tried.
    for key, value in _UNDECLARED.items():
        yield Change((key,), {**config, "text_config": text | {key: value}}, f"text_config.{key}")
    yield _changed(config, is_causal=False)
    for value in (False, True, _LEFT_OUT):
        yield _changed(config, tie_word_embeddings=value)
        inner = _changed(text, tie_word_embeddings=value)
        yield inner._replace(config={**config, "text_config": inner.config})


def _changes(config: Json) -> Iterator[Change]:
    fields = config_fields(str(config["model_type"]))
    for key, annotation in fields.items():
        if key not in _BOOKKEEPING:
            for value in _other_values(key, config.get(key), annotation):
                yield _changed(config, **{key: value})
    for key, value in _UNDECLARED.items():
        if key not in fields:
            yield _changed(config, **{key: value})
    layers = range(int(str(config.get("num_hidden_layers", 2))))
    kinds = [("full_attention", "sliding_attention")[layer % 2] for layer in layers]
    yield _changed(config, layer_types=kinds)
    yield _changed(config, sliding_window_pattern=2, layer_types=_LEFT_OUT)
    yield from _rope_changes(config)


def _other_values(key: str, value: object, annotation: str) -> list[object]:
    others: list[object] = [] if value is None else [_LEFT_OUT, *[None] * ("None" in annotation)]
    if isinstance(value, bool):
        return [*others, not value]
    if isinstance(value, int):
        return [*others, 2 * value or 1]
    if isinstance(value, float):
        return [*others, 2 * value + 0.1]
    if isinstance(value, list):
        return [*others, value[::-1]]
    if value is None:
        return [
            each
            for kind, each in (("bool", True), ("int", 2), ("float", 0.7))
            if kind in annotation
        ]
    return [*others, *(name for name in _NAMES.get(key, ()) if name != value)]


def _rope_changes(config: Json) -> Iterator[Change]:
    own = config.get("rope_parameters")
    if not isinstance(own, dict):
        return
    kinds = [kind for kind, rope in own.items() if isinstance(rope, dict)]
    pairs = int(str(config.get("qk_rope_head_dim", config.get("head_dim") or 16))) // 2
    long = {"short_factor": [1.5] * pairs, "long_factor": [3.0] * pairs, _TRAINED: 16}
    ropes: list[Json] = [
        {"rope_type": "default", "rope_theta": 50.0},
        {"rope_type": "default", "partial_rotary_factor": 0.5},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        {"rope_type": "longrope", **long},
        {"rope_type": "longrope", **long, _TRAINED: 64, "factor": 2.0},
        _LLAMA_3,
        _YARN | {"attention_factor": 1.5, "beta_fast": 2.0, "beta_slow": 0.1, "truncate": False},
        _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    ]
    for turn, rope in enumerate(ropes):
        kind = kinds[turn % len(kinds)] if kinds else None
        changed = own | ({kind: {**own[kind], **rope}} if kind else {**rope})
        yield _changed(config, *rope, rope_parameters=changed)
    by_layer_type = {"full_attention": {**_YARN, "rope_theta": 50.0}}
    yield _changed(config, rope_parameters=by_layer_type)
    yield _changed(config, rope_parameters=by_layer_type, layer_types=_LEFT_OUT)
    # As transformers 4 wrote them.
    old = {"rope_theta": 50.0, "rope_local_base_freq": 20.0, "rope_parameters": _LEFT_OUT}
    yield _changed(config, **old)
    yield _changed(config, rope_scaling={"type": "linear", "factor": 3.0}, **old)
    yield _changed(config, rope_scaling=_YARN, **{_TRAINED: 64}, **old)


def _changed(config: Json, *names: str, **values: object) -> Change:
    changed = {key: value for key, value in {**config, **values}.items() if value is not _LEFT_OUT}
    what = ", ".join(f"no {k}" if v is _LEFT_OUT else f"{k}={v!r}" for k, v in values.items())
    return Change((*names, *values), changed, what)
