"""The int8 sums op in torch."""

import attrs
import torch
from torch import Tensor

from ....domain.errors import HexinferError
from ....domain.model.quantization.schemes import rotation_block
from ....ports import Command, PackedWeight, Runtime, StepShape, Weight
from ....ports.ops.checks import FOREIGN_WEIGHT
from ....ports.ops.int8_sums import check_extremes, check_finish, check_share, check_sums
from ..command import HostCommand, leading
from ..int8 import choose_scale, exact_sums, quantize_weights, rotate, to_whole


@attrs.frozen(kw_only=True, eq=False)
class _Share:
    weight: Weight
    scale: Tensor
    rotation: int

    @property
    def inputs(self) -> int:
        return self.weight.values.shape[1]

    @property
    def outputs(self) -> int:
        return len(self.weight.values)

    @property
    def nbytes(self) -> int:
        tensors = (self.weight.values, self.scale, self.weight.bias)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def rotated(self, x: Tensor, rows: int) -> Tensor:
        return rotate(leading(x, rows).float(), self.rotation)


def _ours(weight: PackedWeight) -> _Share:
    if not isinstance(weight, _Share):
        raise HexinferError(FOREIGN_WEIGHT)
    return weight


@attrs.frozen
class ReferenceInt8Sums:
    _device: torch.device

    def pack(self, whole: Weight, inputs: range) -> PackedWeight:
        check_share(whole, inputs)
        if whole.scale is None or whole.quantize:
            values, scale = quantize_weights(whole.values)
        else:
            values, scale = whole.values, whole.scale
        weight = Weight(
            values=values[:, inputs.start : inputs.stop].to(self._device, copy=True),
            bias=None if whole.bias is None else whole.bias.to(self._device, copy=True),
            inputs=whole.inputs,
        )
        rotation = rotation_block(values.shape[1]) if whole.quantize else 1
        return _Share(weight=weight, scale=scale.to(self._device, copy=True), rotation=rotation)

    def extremes(self, x: Tensor, weight: PackedWeight, out: Tensor) -> Command:
        share = _ours(weight)
        check_extremes(x, weight, out)

        def run(shape: StepShape) -> None:
            if rows := shape.tokens:
                low, high = share.rotated(x, rows).aminmax(dim=1)
                leading(out, rows).copy_(torch.stack((low.clamp(max=0), high.clamp(min=0)), 1))

        return HostCommand(run)

    def sums(self, x: Tensor, weight: PackedWeight, extremes: Tensor, out: Tensor) -> Command:
        share = _ours(weight)
        check_sums(x, weight, extremes, out)

        def run(shape: StepShape) -> None:
            if rows := shape.tokens:
                scale, zero_point = choose_scale(leading(extremes, rows), share.weight.inputs)
                centred = to_whole(share.rotated(x, rows), scale, zero_point) - zero_point
                leading(out, rows).copy_(exact_sums(centred.nan_to_num(), share.weight.values))

        return HostCommand(run)

    def finish(
        self,
        sums: Tensor,
        weight: PackedWeight,
        extremes: Tensor,
        out: Tensor,
        *,
        residual: Tensor | None = None,
    ) -> Command:
        share = _ours(weight)
        check_finish(sums, weight, extremes, out, residual)

        def run(shape: StepShape) -> None:
            if rows := shape.tokens:
                seen, bias = leading(extremes, rows), share.weight.bias
                scale, _ = choose_scale(seen, share.weight.inputs)
                scale = scale.where(seen.isfinite().all(1, keepdim=True), torch.nan)
                y = leading(sums, rows).float() * (scale * share.scale)
                y = y if bias is None else y + bias
                leading(out, rows).copy_(y if residual is None else y + leading(residual, rows))

        return HostCommand(run)


def create(runtime: Runtime) -> ReferenceInt8Sums:
    return ReferenceInt8Sums(runtime.device.torch_device)
