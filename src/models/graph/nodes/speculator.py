"""What only a speculator's graph has, and the node that hands it the target's hidden states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import attrs

from ....domain.dtypes import DType
from ....domain.errors import HexinferError
from ....ports import RMS_NORM, SCALE, Command, Scaling, StepShape
from ....ports.ops.linear import EMBED
from ...loading.weights import WeightLoader
from ..binding import Bind, Binding
from ..node import Node
from .linear import Head
from .rows import RMSNorm

if TYPE_CHECKING:
    from torch import Tensor

# The logit of a token that a head cannot draft. The sampling op wants every one finite.
_NEVER = -1e4


@attrs.define(kw_only=True, eq=False)
class Tap(Node):
    """Copies its input to a tensor that outlasts the step. It has no value of its own."""

    out: Tensor
    norm: RMSNorm | None

    def load(self, weights: WeightLoader) -> Bind:
        norm = self.norm.norm(weights) if self.norm else None

        def bind(binding: Binding) -> list[Command]:
            runtime, x = binding.step.runtime, binding[self.inputs[0]]
            if norm:
                return [runtime[RMS_NORM].bind(x, norm, self.out)]
            return [runtime[SCALE].bind(x, Scaling(), self.out)]

        return bind


@attrs.define(kw_only=True, eq=False)
class Gather(Node):
    """A given table's rows, by given indices."""

    splittable = False

    table: str
    by: str

    @property
    def ops(self) -> Sequence[str]:
        return (EMBED,)

    def load(self, weights: WeightLoader) -> Bind:
        def bind(binding: Binding) -> list[Command]:
            step = binding.step
            table, rows = step.given[self.table], step.given[self.by]
            return [step.runtime.embed.bind(rows, table, binding[self])]

        return bind


@attrs.define(kw_only=True, eq=False)
class Concat(Node):
    splittable = False

    @property
    def ops(self) -> Sequence[str]:
        return (SCALE,)

    def load(self, weights: WeightLoader) -> Bind:
        def bind(binding: Binding) -> list[Command]:
            copy = binding.step.runtime[SCALE]
            parts = binding[self].split([each.width for each in self.inputs], 1)
            pairs = zip(self.inputs, parts, strict=True)
            return [copy.bind(binding[each], Scaling(), part) for each, part in pairs]

        return bind


@attrs.define(kw_only=True, eq=False)
class ReducedHead(Head):
    """It has logits for only some tokens. Its `i`th is of the token `i + offsets[i]`."""

    offsets: str

    def load(self, weights: WeightLoader) -> Bind:
        import torch

        norm, weight, count = self.input_norm(weights), weights.head(), self.spec.outputs
        ids = torch.arange(count)
        if weights.plan.options.load_format != "dummy":
            ids = self._checked(ids, weights)

        def bind(binding: Binding) -> list[Command]:
            step, x = binding.step, binding[self.inputs[0]]
            few = step.runtime.device.zeros((len(step.logits), count), DType.FLOAT32)
            return [
                step.runtime.linear.bind(x, weight, few, norm=norm, rows=step.sample_rows),
                _Scatter(few, ids.to(few.device), step.logits.fill_(_NEVER)),
            ]

        return bind

    def _checked(self, ids: Tensor, weights: WeightLoader) -> Tensor:
        tensors = weights.tensors
        offsets = tensors.peek(self.offsets) if self.offsets in tensors.names else None
        if offsets is not None and offsets.shape == ids.shape and not offsets.is_floating_point():
            ids = ids + offsets
            if ids.min() >= 0 and ids.max() < self.width and len(ids.unique()) == len(ids):
                tensors.pass_over(self.offsets)
                return ids
        raise HexinferError(
            f"The head's d2t must map its {len(ids):,} tokens to distinct ones of the target's "
            f"{self.width:,}. Use a head that was trained for this model."
        )


@attrs.frozen(eq=False)
class _Scatter:
    capturable: ClassVar[bool] = True

    _few: Tensor
    _ids: Tensor
    _logits: Tensor

    def run(self, shape: StepShape) -> None:
        self._logits[: shape.samples].index_copy_(1, self._ids, self._few[: shape.samples])
