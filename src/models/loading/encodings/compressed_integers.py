"""compressed-tensors' integers, such as W4A16 and W8A16."""

import torch
from torch import Tensor

from ....domain.dtypes import DType
from ....domain.errors import HexinferError
from ....domain.model.quantization.compressed_tensors import CompressedIntegers
from ....ports import Weight
from .packing import unpack, words_for
from .stored import StoredLayer
from .tiles import input_order, integer_weight


def decode(scheme: CompressedIntegers, layer: StoredLayer) -> Weight:
    tensors, name, outputs, inputs, rows = layer
    bits, counts = scheme.format.bits, scheme.tile.counts(outputs, inputs)
    if scheme.packed:
        shape = (outputs, words_for(inputs, bits))
        codes = unpack(layer.read("weight_packed", shape, DType.INT32)[rows], bits, inputs)
    else:
        signed = layer.read("weight", (outputs, inputs), DType.INT8)[rows]
        codes = _offset(signed, bits, layer, "weight")
    scales = tensors.scales(f"{name}.weight_scale", counts, scheme.format.scales)
    order = input_order(scheme, layer, "weight_g_idx", declared=scheme.ordered)
    return integer_weight(scheme, layer, codes, scales, _zero_points(scheme, layer), order)


def _zero_points(scheme: CompressedIntegers, layer: StoredLayer) -> Tensor | None:
    bits, part = scheme.format.bits, "weight_zero_point"
    down, across = scheme.tile.counts(layer.outputs, layer.inputs)
    if scheme.format.signed:
        layer.tensors.expect_zeros(f"{layer.name}.{part}")
        return None
    if scheme.packed and scheme.tile.outputs == 1:
        packed = layer.read(part, (words_for(down, bits), across), DType.INT32)
        return unpack(packed.T, bits, down).T
    signed = layer.tensors.table(f"{layer.name}.{part}", (down, across), DType.INT8)
    return _offset(signed, bits, layer, part)


def _offset(signed: Tensor, bits: int, layer: StoredLayer, part: str) -> Tensor:
    codes = signed.view(torch.uint8) + (1 << bits - 1)
    if layer.has(part) and int(codes.max()) >> bits:
        raise HexinferError(
            f"The tensor {layer.name}.{part} does not fit in {bits} bits, as config.json implies. "
            "Check its quantization_config."
        )
    return codes.bitwise_and_((1 << bits) - 1)  # dummy weights use every bit
