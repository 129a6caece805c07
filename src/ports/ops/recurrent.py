"""The ops that carry a state from token to token. They compute in float32.

Each runs `shape.sequences` sequences, which lie within `shape.tokens` rows, and writes only their
rows of `out`. Their inputs may be columns of one buffer. None is changed, and none may be `out`.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Protocol

import attrs

from ...domain.dtypes import MODEL_DTYPES, DType
from ...domain.errors import HexinferError
from ...domain.model.recurrent import ConvSpec, ScanSpec
from ...domain.model.state import StateSpec
from ..program import Command
from .checks import check_apart, check_tensor
from .name import OpName
from .state import StateBatch

if TYPE_CHECKING:
    from torch import Tensor

L2_EPS = 1e-6
"""The delta rule divides each head of q and k by `sqrt(sum(x * x) + L2_EPS)`."""

_INT = (DType.INT32,)
_FLOAT = (DType.FLOAT32,)


@attrs.frozen(eq=False)
class ConvWeights:
    """float32, on the device."""

    weight: Tensor
    """[taps, channels]. The last tap multiplies the token itself."""
    bias: Tensor | None = None


@attrs.frozen(eq=False)
class Decay:
    """A token's step is `softplus(dt + bias)`, within `limits`. Its decay is `exp(rate * step)`.

    Both tensors are float32 [heads], on the device.
    """

    rate: Tensor
    """Negative: `-exp(A_log)`."""
    bias: Tensor
    limits: tuple[float, float] = (0.0, math.inf)


@attrs.frozen(eq=False)
class ScanInputs:
    q: Tensor
    k: Tensor
    """Both are [tokens, key_heads * key_size]."""
    v: Tensor
    """[tokens, heads * value_size], as `out` is."""
    dt: Tensor
    """[tokens, heads]"""


class CausalConvOp(Protocol):
    def bind(
        self,
        x: Tensor,
        spec: ConvSpec,
        weights: ConvWeights,
        batch: StateBatch,
        out: Tensor,
        *,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> Command:
        """`out = conv(x) + bias`, through SiLU if the spec says so. All are [tokens, channels].

        With LFM2's `gates`, the first multiplies `x` on its way into the convolution and the
        state, and the second multiplies the result.
        """


class DeltaRuleOp(Protocol):
    def bind(
        self,
        inputs: ScanInputs,
        beta: Tensor,
        spec: ScanSpec,
        decay: Decay,
        batch: StateBatch,
        out: Tensor,
    ) -> Command:
        """The gated delta rule. `beta` is [tokens, heads]. With q and k L2-normed, each head does:

        S *= decay;  S += outer(k, sigmoid(beta) * (v - k @ S));  out = q @ S / sqrt(key_size)
        """


class MambaScanOp(Protocol):
    def bind(
        self,
        inputs: ScanInputs,
        skip: Tensor,
        spec: ScanSpec,
        decay: Decay,
        batch: StateBatch,
        out: Tensor,
    ) -> Command:
        """Mamba-2's scan. `skip` is its D, float32 [heads]. Each head does:

        S = decay * S + outer(k, step * v);  out = q @ S + skip * v
        """


CAUSAL_CONV = OpName[CausalConvOp]("causal_conv")
DELTA_RULE = OpName[DeltaRuleOp]("delta_rule")
MAMBA_SCAN = OpName[MambaScanOp]("mamba_scan")


def check_causal_conv(
    x: Tensor,
    spec: ConvSpec,
    weights: ConvWeights,
    batch: StateBatch,
    out: Tensor,
    gates: tuple[Tensor, Tensor] | None,
) -> None:
    _check_state(batch, spec.state)
    check_tensor("out", out, (None, spec.channels), MODEL_DTYPES)
    for name, tensor in (("x", x), *(("A gate", gate) for gate in gates or ())):
        _check_input(name, tensor, spec.channels, out)
    check_tensor("The convolution's weight", weights.weight, (spec.taps, spec.channels), _FLOAT)
    if weights.bias is not None:
        check_tensor("The convolution's bias", weights.bias, (spec.channels,), _FLOAT)


def check_delta_rule(
    inputs: ScanInputs, beta: Tensor, spec: ScanSpec, decay: Decay, batch: StateBatch, out: Tensor
) -> None:
    _check_scan(inputs, spec, decay, batch, out)
    _check_input("beta", beta, spec.heads, out)


def check_mamba_scan(
    inputs: ScanInputs, skip: Tensor, spec: ScanSpec, decay: Decay, batch: StateBatch, out: Tensor
) -> None:
    _check_scan(inputs, spec, decay, batch, out)
    check_tensor("skip", skip, (spec.heads,), _FLOAT)


def _check_scan(
    inputs: ScanInputs, spec: ScanSpec, decay: Decay, batch: StateBatch, out: Tensor
) -> None:
    _check_state(batch, spec.state)
    check_tensor("out", out, (None, spec.value_width), MODEL_DTYPES)
    widths = {"q": spec.key_width, "k": spec.key_width, "v": spec.value_width, "dt": spec.heads}
    for name, width in widths.items():
        _check_input(name, getattr(inputs, name), width, out)
    check_tensor("The decay's rate", decay.rate, (spec.heads,), _FLOAT)
    check_tensor("The decay's bias", decay.bias, (spec.heads,), _FLOAT)
    if not 0 <= decay.limits[0] <= decay.limits[1]:
        raise HexinferError(f"A step's limits must rise from 0 or more, not {decay.limits}.")


def _check_input(name: str, tensor: Tensor, width: int, out: Tensor) -> None:
    check_tensor(name, tensor, (None, width), MODEL_DTYPES)
    check_apart(name, tensor, out)


def _check_state(batch: StateBatch, spec: StateSpec) -> None:
    check_tensor("pool", batch.pool, (None, None), _FLOAT)
    check_tensor("tables", batch.tables, (None, None), _INT)
    check_tensor("places", batch.places, (spec.pieces, 2), _INT)
    for name in ("query_starts", "query_counts", "sources", "targets"):
        check_tensor(name, getattr(batch, name), (None,), _INT)
    if batch.pool.shape[1] < spec.piece_size:
        raise HexinferError(
            f"A block of {batch.pool.shape[1]} floats cannot hold a piece of {spec.piece_size}."
        )
