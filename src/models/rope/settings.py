"""Reading rope settings, as transformers 4 and 5 write them.

A math library's last bits differ between processors, so frequencies are worked out in decimal
arithmetic.
"""

import math
from collections.abc import Iterable, Mapping
from decimal import Context, Decimal, localcontext

import attrs

from ...domain.checks import real_number
from ...domain.errors import HexinferError
from ...domain.json_fields import Fields
from ..config import Config
from .tables import LongRope, Rope

_TURN = Decimal(math.tau)
_TRAINED = "original_max_position_embeddings"
# `dynamic` differs from `default` only past the model's positions.
_KINDS = ("default", "dynamic", "linear", "llama3", "longrope", "yarn")


def rope_parameters(config: Config) -> Fields:
    """Of a model whose layers all have the same, with what the config's top level adds."""
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    if any(kind in rope for kind in config.texts("layer_types")):
        raise HexinferError(f"{rope.source} cannot go by layer type: this family has one rope.")
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.has(key)}
    trained = {_TRAINED: config[_TRAINED]} if config.has(_TRAINED) else {}
    return Fields({**outer, **rope, **trained}, rope.source)


def read_rope(
    config: Config,
    head_size: int | None = None,
    *,
    partial: bool = False,
    interleaved: bool = False,
) -> Rope:
    """Only with `partial` does `partial_rotary_factor` apply."""
    rope = build_rope(config, rope_parameters(config), head_size or config.head_size, partial)
    return attrs.evolve(rope, interleaved=interleaved)


def read_ropes(config: Config, thetas: Mapping[str, float]) -> dict[str, Rope]:
    """By layer type, each with a default base. `rope_scaling` applies to full attention alone."""
    given, ropes = config.section("rope_parameters"), {}
    for kind, theta in thetas.items():
        own = given.section(kind)
        rope = {"partial_rotary_factor": config.raw("partial_rotary_factor"), "rope_theta": theta}
        rope |= own or {"rope_type": "default"}
        if kind == "full_attention":
            rope |= config.section("rope_scaling")
        rope["truncate"] = given.get("truncate", True)  # transformers looks for it only there
        ropes[kind] = build_rope(config, Fields(rope, own.source), config.head_size, partial=False)
    return ropes


def rope_type(rope: Fields) -> str:
    return rope.text("rope_type", rope.text("type", "default"))


def build_rope(config: Config, rope: Fields, head_size: int, partial: bool) -> Rope:
    kind = rope.choice("rope_type", _KINDS, rope_type(rope))
    size = _rotary_size(rope, head_size) if partial or kind != "default" else head_size
    if size != head_size and not partial:
        raise rope.refusal("partial_rotary_factor", "must be 1 for this model")
    positions = config.count("max_position_embeddings")
    trained, base = rope.count(_TRAINED, positions), rope.number("rope_theta", 10_000)
    real_number(f"{config.source}: rope_theta", base, 1, above=True)
    with localcontext(Context(prec=30)):
        log_base = Decimal(base).ln()
        plain = [(-log_base * 2 * pair / size).exp() for pair in range(size // 2)]
        factor, magnitude, long = Decimal(1), Decimal(1), None
        # The share of each frequency that is slowed down by the factor.
        slowed = [Decimal(1)] * len(plain)
        if kind in ("linear", "llama3", "yarn"):
            factor = Decimal(rope.number("factor", positions / trained if kind == "yarn" else None))
        if kind == "llama3":
            slowed = _llama3_shares(rope, plain, trained)
        if kind == "yarn":
            slowed = _yarn_shares(rope, size, log_base, trained)
            magnitude = _yarn_magnitude(rope, factor)
        if kind in ("linear", "yarn"):
            positions = max(positions, int(trained * factor))
        if kind == "longrope":
            long = LongRope(trained, _floats(_divided(plain, rope, "long_factor")))
            plain = _divided(plain, rope, "short_factor")
            magnitude = _longrope_magnitude(rope, positions, trained)
        frequencies = _floats(
            frequency * (1 - share + share / factor)
            for frequency, share in zip(plain, slowed, strict=True)
        )
    return Rope(
        head_size=head_size,
        frequencies=frequencies,
        max_positions=positions,
        magnitude=float(magnitude),
        long=long,
    )


def proportional_rope(config: Config, rope: Fields, head_size: int) -> Rope:
    """A whole head's frequencies, of which only the first `partial_rotary_factor` turn."""
    share = rope.number("partial_rotary_factor", 1, zero=True)
    if share > 1:
        raise rope.refusal("partial_rotary_factor", "must be at most 1")
    plain = {
        "rope_type": "linear",
        "factor": rope.number("factor", 1),
        "rope_theta": rope.number("rope_theta"),
    }
    whole = build_rope(config, Fields(plain, rope.source), head_size, partial=False)
    turning = int(share * head_size // 2)
    return attrs.evolve(
        whole,
        frequencies=whole.frequencies[:turning] + (0.0,) * (head_size // 2 - turning),
        max_positions=config.count("max_position_embeddings"),
    )


def latent_score_gain(rope: Fields) -> float:
    """What scaling multiplies MLA's scores by, so that it reaches the unrotated part too."""
    weight = rope.number("mscale_all_dim", 0, zero=True)
    if not weight or rope_type(rope) == "default":
        return 1.0
    with localcontext(Context(prec=30)):
        return float(_growth(Decimal(rope.number("factor")), weight) ** 2)


def _rotary_size(rope: Fields, head_size: int) -> int:
    size = int(head_size * rope.number("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_size:
        raise rope.refusal(
            "partial_rotary_factor", f"must leave whole pairs of {head_size} elements"
        )
    return size


def _floats(values: Iterable[Decimal]) -> tuple[float, ...]:
    return tuple(map(float, values))


def _divided(frequencies: list[Decimal], rope: Fields, key: str) -> list[Decimal]:
    factors = rope.numbers(key, len(frequencies))
    return [each / Decimal(factor) for each, factor in zip(frequencies, factors, strict=True)]


def _longrope_magnitude(rope: Fields, positions: int, trained: int) -> Decimal:
    if rope.has("attention_factor"):
        return Decimal(rope.number("attention_factor"))
    factor = Decimal(max(1, rope.number("factor", positions / trained)))
    return (1 + factor.ln() / Decimal(max(2, trained)).ln()).sqrt()


def _growth(factor: Decimal, weight: float) -> Decimal:
    return 1 + Decimal(weight) * max(factor, Decimal(1)).ln() / 10


def _ramp(value: Decimal, zero_at: Decimal, one_at: Decimal) -> Decimal:
    span = (one_at - zero_at) or Decimal("0.001")
    return min(Decimal(1), max(Decimal(0), (value - zero_at) / span))


def _llama3_shares(rope: Fields, frequencies: list[Decimal], trained: int) -> list[Decimal]:
    """By how many turns each frequency made within the trained context."""
    few, many = (Decimal(rope.number(key)) for key in ("low_freq_factor", "high_freq_factor"))
    return [1 - _ramp(frequency * trained / _TURN, few, many) for frequency in frequencies]


def _yarn_shares(rope: Fields, head_size: int, log_base: Decimal, trained: int) -> list[Decimal]:
    def pair_that_turns(times: float) -> Decimal:
        return (trained / (_TURN * Decimal(times))).ln() * head_size / (2 * log_base)

    fast = pair_that_turns(rope.number("beta_fast", 0, zero=True) or 32)
    slow = pair_that_turns(rope.number("beta_slow", 0, zero=True) or 1)
    if rope.get("truncate", True):
        fast, slow = Decimal(math.floor(fast)), Decimal(math.ceil(slow))
    fast, slow = max(fast, Decimal(0)), min(slow, Decimal(head_size - 1))
    return [_ramp(Decimal(pair), fast, slow) for pair in range(head_size // 2)]


def _yarn_magnitude(rope: Fields, factor: Decimal) -> Decimal:
    if rope.has("attention_factor"):
        return Decimal(rope.number("attention_factor"))
    rotary, whole = (rope.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    if rotary and whole:
        return _growth(factor, rotary) / _growth(factor, whole)
    return _growth(factor, 1)
