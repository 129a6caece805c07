"""The embedding and linear ops.

Activations are [rows, width], dense along the width, and their rows may be strided.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import attrs

from ..program import Command
from .groups import Groups
from .name import OpName

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(kw_only=True)
class InputQuantization:
    """How an int8 layer's input becomes `clamp(round(x / scale) + zero_point, -128, 127)`.

    Rounding is to nearest, ties to even. With no `scale`, each row gets its own: `max|x| / 127`
    if symmetric; else `(max - min) / 255` over a range that includes 0, with the zero point
    `round(-128 - min / scale)`. A scale of 0 is replaced by 1.
    """

    scale: float | None = None
    zero_point: int = 0
    symmetric: bool = True


@attrs.frozen(kw_only=True, eq=False)
class Weight:
    """One linear layer as the checkpoint has it. Its tensors may be views of a file on the host.

    An int8 layer computes `sa[m] * sw[n] * (sum a[m,k] w[n,k] - zp[m] * sum w[n,k]) + bias[n]`,
    with the integer sums exact. A float layer sums in float32.
    """

    values: Tensor
    """[outputs, inputs]: float32, float16, bfloat16, int8, or uint8 codes."""
    bias: Tensor | None = None
    """float32 [outputs]."""
    scale: Tensor | None = None
    """float32 [outputs], for int8 values."""
    inputs: InputQuantization = InputQuantization()
    quantize: bool = False
    """Make float values int8 while packing, with the scale `max|w| / 127` for each output.

    The weights and, on each run, the inputs are first multiplied by an orthonormal Sylvester
    Hadamard matrix, in blocks of `rotation_block(inputs)`.
    """
    groups: Groups | None = None
    """For codes. Only an adapter that declares `WeightFormat.GROUPED` or `FP8` is given any."""


@attrs.frozen(eq=False)
class Norm:
    """RMS norm: `x / sqrt(mean(x * x) + eps) * weight`, with a float32 weight on the device."""

    weight: Tensor
    eps: float


@runtime_checkable
class PackedWeight(Protocol):
    """Weights in an op's own format. Only the op that packed them can multiply by them."""

    @property
    def inputs(self) -> int: ...

    @property
    def outputs(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


class EmbedOp(Protocol):
    def reads(self, weight: PackedWeight) -> bool:
        """Whether this output head can serve as the table, so that tied weights are kept once."""

    def bind(self, tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> Command:
        """`out[i] = table[tokens[i]]`, for int32 tokens and a [vocabulary, width] table."""


class LinearOp(Protocol):
    def pack(self, parts: Sequence[Weight]) -> PackedWeight:
        """Copies layers that share an input, as q, k and v do. Each keeps its own scheme."""

    def bind(
        self,
        x: Tensor,
        weight: PackedWeight,
        out: Tensor,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Command:
        """`out = layers(norm(x)) + residual`, with the parts' outputs side by side.

        It runs on `shape.tokens` rows. Given int32 `rows`, it runs on `x[rows[:shape.samples]]`,
        and `out` may be float32 whatever `x` is. `residual` may be `out`; `x` may not.
        """


class GatedLinearOp(Protocol):
    def pack(self, gate: Weight, up: Weight) -> PackedWeight:
        """Copies two layers of one shape. Each keeps its own scheme."""

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        """`out = activation(gate(norm(x))) * up(norm(x))`, on `shape.tokens` rows."""


EMBED = OpName[EmbedOp]("embed")
LINEAR = OpName[LinearOp]("linear")
GATED_LINEAR = OpName[GatedLinearOp]("gated_linear")
"""Its activation is SiLU."""
GEGLU = OpName[GatedLinearOp]("geglu")
"""Its activation is GELU, in the tanh form."""
