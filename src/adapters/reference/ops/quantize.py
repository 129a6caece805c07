"""Quantising a layer at load, in torch on the adapter's device."""

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from ....domain.model.groups import GroupFormat
from ....ports import Groups, Runtime, Weight
from ....ports.ops.quantize import FP8_MAX, REACHES, check_quantize
from .. import int8


@attrs.frozen
class ReferenceQuantize:
    _device: torch.device

    def quantize(self, values: Tensor, format: GroupFormat, *, rotate: bool) -> Weight:
        check_quantize(values, format)
        parts = []
        for rows in int8.slices(values) if self._device.type == "cpu" else values.split(8192):
            floats = rows.to(self._device).float()
            made = (_fp8 if format.fp8 else _searched)(
                int8.rotate(floats) if rotate else floats, format
            )
            parts.append([each.cpu() for each in made])
        codes, scales, *subscales = map(torch.cat, zip(*parts, strict=True))
        groups = Groups(
            format=format,
            scales=scales,
            subscales=subscales[0] if subscales else None,
            rotated=rotate,
            fp8_inputs=format.fp8,
        )
        return Weight(values=codes, groups=groups)


def _fp8(x: Tensor, form: GroupFormat) -> tuple[Tensor, ...]:
    scale = x.abs().amax(1, keepdim=True) / FP8_MAX
    codes = (x / scale).nan_to_num(0).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scale.repeat(1, -(-x.shape[1] // form.block))


def _searched(x: Tensor, form: GroupFormat) -> tuple[Tensor, ...]:
    def levels(scale: Tensor) -> Tensor:
        return (x / scale).nan_to_num(0, 0, 0).round().clamp(-form.zero, form.zero - 1)

    inputs = x.shape[1]
    x = pad(x, (0, -inputs % form.block)).unflatten(1, (-1, form.block // form.group, form.group))
    peak = x.gather(3, x.abs().argmax(3, keepdim=True))
    best, scale = torch.zeros_like(peak), torch.zeros_like(peak)
    for reach in REACHES:
        whole = levels(peak / -(form.zero + reach))
        along = (x * whole).sum(3, keepdim=True)
        fitted = along / (whole * whole).sum(3, keepdim=True)
        better = along * fitted > best
        best, scale = (along * fitted).where(better, best), fitted.where(better, scale)
    of_block = (scale.abs().amax(2, keepdim=True) / 127).bfloat16()
    subscales = (scale / of_block).nan_to_num(0).round().clamp(-127, 127)
    codes = (levels(subscales * of_block) + form.zero).to(torch.uint8).flatten(1)[:, :inputs]
    small = subscales.to(torch.int8).view(torch.uint8).flatten(1)[:, : -(-inputs // form.group)]
    return codes, of_block.flatten(1), small


def create(runtime: Runtime) -> ReferenceQuantize:
    return ReferenceQuantize(runtime.device.torch_device)
