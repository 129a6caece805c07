"""The short causal convolution."""

from torch import Tensor

from .....domain.model.recurrent import ConvSpec
from .....ports import Command
from .....ports.ops.recurrent import ConvWeights, check_causal_conv
from .....ports.ops.state import StateBatch
from ..commands import Context, NativeOp
from ..recurrent import state_tensors


class NativeCausalConv(NativeOp):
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
        check_causal_conv(x, spec, weights, batch, out, gates)
        before, after = gates or (None, None)
        rows = {"x": x, "before": before, "after": after, "out": out}
        tensors = {"weight": weights.weight, "bias": weights.bias, **rows, **state_tensors(batch)}
        return self._named("causal_conv", tensors, {"span": spec.span, "silu": spec.silu})


def create(context: Context) -> NativeCausalConv:
    return NativeCausalConv(context)
