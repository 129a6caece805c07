"""Rotary position tables, with linear, llama3 and YaRN scaling.

A math library's last bits differ between processors, so frequencies are worked out in decimal
arithmetic, and sines from sums and products alone.
"""

from __future__ import annotations

import math
from decimal import Context, Decimal, localcontext
from typing import TYPE_CHECKING

import attrs

from ...domain.checks import one_of, real_number
from ...domain.dtypes import DType
from ...domain.errors import HexinferError
from ...domain.json_fields import Fields
from ...ports import Device

if TYPE_CHECKING:
    from torch import Tensor

_TURN = Decimal(math.tau)
_ROWS_AT_ONCE = 1024


@attrs.frozen
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float
    max_positions: int

    def table(self, device: Device, positions: int) -> Tensor:
        """float32 [positions, head size]: the cosines, then the sines."""
        import numpy as np
        import torch

        from .trigonometry import cosine_and_sine

        frequencies = np.array(self.frequencies, np.float32)
        table = device.zeros((positions, 2 * len(frequencies)), DType.FLOAT32)
        for start in range(0, positions, _ROWS_AT_ONCE):
            end = min(positions, start + _ROWS_AT_ONCE)
            # The angle is rounded to float32, as it was when the model was trained.
            angles = np.arange(start, end, dtype=np.float32)[:, None] * frequencies
            rows = np.hstack(cosine_and_sine(angles.astype(np.float64))) * self.magnitude
            table[start:end] = torch.from_numpy(rows.astype(np.float32))
        return table


def read_rope(config: Fields, head_size: int) -> Rope:
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    spelled = rope.text("rope_type", rope.text("type", "default"))
    kind = one_of(f"{rope.source}: rope_type", spelled, ("default", "linear", "llama3", "yarn"))
    if rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1)) != 1:
        raise HexinferError(f"{config.source}: a partial_rotary_factor is not supported.")
    positions = config.count("max_position_embeddings")
    trained = rope.count("original_max_position_embeddings", positions)
    base = rope.number("rope_theta", config.number("rope_theta", 10_000))
    real_number(f"{config.source}: rope_theta", base, 1, above=True)
    with localcontext(Context(prec=30)):
        log_base = Decimal(base).ln()
        plain = [(-log_base * 2 * pair / head_size).exp() for pair in range(head_size // 2)]
        factor, magnitude = Decimal(1), Decimal(1)
        # The share of each frequency that is slowed down by the factor.
        slowed = [Decimal(1)] * len(plain)
        if kind != "default":
            factor = Decimal(rope.number("factor", positions / trained if kind == "yarn" else None))
        if kind == "llama3":
            slowed = _llama3_shares(rope, plain, trained)
        if kind == "yarn":
            slowed = _yarn_shares(rope, head_size, log_base, trained)
            magnitude = _yarn_magnitude(rope, factor)
            positions = max(positions, int(trained * factor))
        frequencies = tuple(
            float(frequency * (1 - share + share / factor))
            for frequency, share in zip(plain, slowed, strict=True)
        )
    return Rope(frequencies, float(magnitude), positions)


def latent_score_gain(config: Fields) -> float:
    """What scaling multiplies MLA's scores by, so that it reaches the unrotated part too."""
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    weight = rope.number("mscale_all_dim", 0, zero=True)
    if not weight or rope.text("rope_type", rope.text("type", "default")) == "default":
        return 1.0
    with localcontext(Context(prec=30)):
        return float(_growth(Decimal(rope.number("factor")), weight) ** 2)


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

    fast = pair_that_turns(rope.number("beta_fast", 32))
    slow = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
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
