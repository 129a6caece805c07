"""FP8 weights, under either library's names."""

import torch

from ....domain.dtypes import DType
from ....domain.model.quantization.fp8 import StoredFP8
from ....ports import Groups, Weight
from .stored import StoredLayer
from .tiles import per_group


def decode(scheme: StoredFP8, layer: StoredLayer) -> Weight:
    tensors, name, outputs, inputs, rows = layer
    codes = layer.read("weight", (outputs, inputs), DType.FP8_E4M3)[rows].view(torch.uint8)
    # Despite its name, it multiplies the weights too.
    part = "weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale"
    scales = tensors.scales(f"{name}.{part}", scheme.tile.counts(outputs, inputs)).float()
    tensors.expect_zeros(f"{name}.weight_zero_point")
    groups = Groups(
        format=scheme.format, scales=per_group(scales, scheme, layer), fp8_inputs=scheme.fp8_inputs
    )
    return Weight(values=codes, groups=groups)
