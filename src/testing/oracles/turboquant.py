"""TurboQuant's slot format in float64. Only the rotation, a constant of it, is the ports' own."""

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ...domain import KVDType
from ...ports.ops.turboquant import key_rotation
from ..harness.harness import EPS32, assert_close
from .linear import Expected

BITS = {
    KVDType.TURBOQUANT_K8V4: {"key": 8, "value": 4},
    KVDType.TURBOQUANT_4BIT_NC: {"key": 4, "value": 4},
    KVDType.TURBOQUANT_K3V4_NC: {"key": 3, "value": 4},
    KVDType.TURBOQUANT_3BIT_NC: {"key": 3, "value": 3},
}
LLOYD_MAX_ERROR = {4: 0.0095, 3: 0.0345}
_HALF = torch.finfo(torch.float16)
Planes = Mapping[str, Tensor]


@functools.cache
def levels(bits: int) -> Tensor:
    """By code: the positive ones, ascending, and then their negatives."""
    found = torch.linspace(0.1, 2.5, 2 ** (bits - 1), dtype=torch.float64)
    for _ in range(600):
        edges = torch.cat((found.new_zeros(1), (found[1:] + found[:-1]) / 2, found[:1] * math.inf))
        density = (-(edges**2) / 2).exp() / math.sqrt(2 * math.pi)
        found = -density.diff() / torch.special.ndtr(edges).diff()
    return torch.cat((found, -found)).half().double()


def turned(heads: Tensor) -> Tensor:
    return heads.cpu().double() @ key_rotation(heads.shape[-1]).double()


def codes(planes: Planes, name: str, bits: int) -> Tensor:
    def fields(plane: Tensor, width: int) -> Tensor:
        return torch.stack([plane.long() // 2**at % 2**width for at in range(0, 8, width)], -1)

    if bits == 4:
        return fields(planes[f"{name}_codes"], 4).flatten(-2)
    low, top = fields(planes[f"{name}_codes"], 2), fields(planes[f"{name}_top_bits"], 1)
    return low.flatten(-2) + 4 * top.flatten(-2)


def turned_keys(planes: Planes, bits: int) -> Tensor:
    """As they are stored: rotated."""
    return planes["key_gain"].double() * levels(bits)[codes(planes, "key", bits)]


def values(planes: Planes, bits: int) -> Tensor:
    minimum, step = planes["value_range"].double().chunk(2, -1)
    return minimum + step * codes(planes, "value", bits)


def key_error(planes: Planes, bits: int, keys: Tensor) -> float:
    """The mean relative squared error of the levels alone, before they are renormalised."""
    return float((levels(bits)[codes(planes, "key", bits)] - _unit(turned(keys))).square().mean())


def assert_keys(planes: Planes, bits: int, keys: Expected, eps: float) -> None:
    """Each level is the nearest one, and each key is as long as it was."""
    __tracebackhide__ = True
    exact = turned(keys.value.clamp(-_HALF.max, _HALF.max))
    rms, unit = _rms(exact), _unit(exact)
    # Rounding may carry a coordinate that is this close to an edge over it.
    slack = _rms(keys.tolerance) / rms.clamp(min=1e-30) + 4 * eps
    found = levels(bits)[codes(planes, "key", bits)]
    least = (unit[..., None] - levels(bits)).abs().amin(-1)
    assert_close("A key's level", found, unit, least + 2 * slack)
    gain = (rms / _rms(found)).clamp(max=_HALF.max)
    _assert_half("A key's gain", planes["key_gain"], gain, 2 * _rms(keys.tolerance))


def assert_values(planes: Planes, bits: int, given: Tensor) -> None:
    """The range is the head's own, and each code is the nearest that the stored range has."""
    __tracebackhide__ = True
    exact, last = given.double().clamp(-_HALF.max, _HALF.max), 2**bits - 1
    low, high = exact.aminmax(dim=-1, keepdim=True)
    minimum, step = planes["value_range"].double().chunk(2, -1)
    _assert_half("A value's minimum", minimum, low)
    _assert_half("A value's step", step, (high - low) / last)
    reachable = exact.clamp(minimum, minimum + last * step)
    assert_close("A value", values(planes, bits), reachable, step * (0.5 + 4 * last * EPS32))


def _assert_half(name: str, found: Tensor, exact: Tensor, slack: Tensor | float = 0.0) -> None:
    __tracebackhide__ = True
    rounding = exact.abs().clamp(min=_HALF.tiny) * (_HALF.eps / 2 + 8 * EPS32)
    assert_close(name, found, exact, rounding + slack)


def _rms(heads: Tensor) -> Tensor:
    return heads.square().mean(-1, keepdim=True).sqrt()


def _unit(heads: Tensor) -> Tensor:
    return heads / _rms(heads).clamp(min=1e-30)
