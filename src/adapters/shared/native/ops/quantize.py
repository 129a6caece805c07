"""The op that quantises a layer at load."""

import torch
from torch import Tensor

from .....domain.model.groups import GroupFormat
from .....domain.model.quantization.schemes import rotation_block
from .....ports import Groups, StepShape, Weight
from .....ports.ops.quantize import REACHES, check_quantize
from ..commands import Context, NativeOp


class NativeQuantize(NativeOp):
    def quantize(self, values: Tensor, format: GroupFormat, *, rotate: bool) -> Weight:
        check_quantize(values, format)
        outputs, inputs = values.shape

        def one_for_each(span: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(outputs, -(-inputs // span), dtype=dtype)

        codes = one_for_each(1, torch.uint8)
        groups = Groups(
            format=format,
            scales=one_for_each(format.block, torch.float32 if format.fp8 else torch.bfloat16),
            subscales=None if format.fp8 else one_for_each(format.group, torch.uint8),
            rotated=rotate,
            fp8_inputs=format.fp8,
        )
        reaches = None if format.fp8 else torch.tensor(REACHES, dtype=torch.float32)
        self._named(
            "quantize",
            {"values": values, "codes": codes, "reaches": reaches, **groups.tensors},
            {"bits": format.bits, "rotation": rotation_block(inputs) if rotate else 0},
        ).run(StepShape(0))
        return Weight(values=codes, groups=groups)


def create(context: Context) -> NativeQuantize:
    return NativeQuantize(context)
