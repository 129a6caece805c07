"""GPTQ's layout, whose tensors have a column for each output."""

from torch import Tensor

from ....domain.dtypes import DType
from ....domain.errors import HexinferError
from ....domain.model.quantization.gptq import GPTQ
from ....ports import Weight
from .packing import unpack, words_for
from .stored import StoredLayer
from .tiles import input_order, integer_weight


def decode(scheme: GPTQ, layer: StoredLayer) -> Weight:
    tensors, name, outputs, inputs, rows = layer
    bits, (_, groups) = scheme.format.bits, scheme.tile.counts(outputs, inputs)
    packed = layer.read("qweight", (words_for(inputs, bits), outputs), DType.INT32)
    codes = unpack(packed[:, rows].T, bits, inputs)
    scales = tensors.scales(f"{name}.scales", (groups, outputs), scheme.format.scales).T
    # AutoGPTQ gave every layer a bias.
    if layer.has("bias") and not tensors.peek(f"{name}.bias").any():
        tensors.pass_over(f"{name}.bias")
    order = input_order(scheme, layer, "g_idx", declared=scheme.ordered)
    return integer_weight(scheme, layer, codes, scales, _zero_points(scheme, layer, groups), order)


def _zero_points(scheme: GPTQ, layer: StoredLayer, groups: int) -> Tensor | None:
    form, bits, ones = scheme.format, scheme.format.bits, (1 << scheme.format.bits) - 1
    packed = layer.read("qzeros", (groups, words_for(layer.outputs, bits)), DType.INT32)
    if not scheme.zeros_less_one:
        zeros = unpack(packed, bits, layer.outputs)
    elif 32 % bits:
        zeros = (unpack(packed, bits, layer.outputs) + 1) & ones
    else:
        # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next.
        zeros = unpack(packed + 0xFFFFFFFF // ones, bits, layer.outputs)
    if not form.signed:
        return zeros.T
    if layer.has("qzeros") and (zeros != form.zero).any():
        raise HexinferError(
            f"The zero points in {layer.name}.qzeros are not all {form.zero}, as config.json "
            "implies. Check sym and checkpoint_format in its quantization_config."
        )
    return None
