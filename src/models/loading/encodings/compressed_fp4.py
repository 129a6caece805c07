"""compressed-tensors' NVFP4 and MXFP4. Our levels are doubled, so the scales are halved."""

import torch

from ....domain.dtypes import DType
from ....domain.model.groups import Subscales
from ....domain.model.quantization.compressed_tensors import CompressedFP4
from ....ports import Groups, Weight
from .packing import unpack
from .stored import StoredLayer


def decode(scheme: CompressedFP4, layer: StoredLayer) -> Weight:
    tensors, name, outputs, inputs, rows = layer
    form, counts = scheme.format, scheme.tile.counts(outputs, inputs)
    packed = layer.read("weight_packed", (outputs, -(-inputs // 2)), DType.UINT8)
    codes = unpack(packed[rows], form.bits, inputs)
    if form.subscales is Subscales.E8M0:
        groups = Groups(
            format=form, subscales=layer.read("weight_scale", counts, DType.UINT8)[rows]
        )
    else:
        divisor = tensors.scale(f"{name}.weight_global_scale")
        groups = Groups(
            format=form,
            scales=torch.full(
                (len(codes), -(-inputs // form.block)), 0.5 / divisor, dtype=torch.float32
            ),
            subscales=layer.read("weight_scale", counts, DType.FP8_E4M3)[rows].view(torch.uint8),
        )
    return Weight(values=codes, groups=groups)
