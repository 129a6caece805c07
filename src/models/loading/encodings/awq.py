"""AWQ's gemm layout, in which a word holds one input's codes for eight outputs."""

import torch
from torch import Tensor

from ....domain.dtypes import DType
from ....domain.model.quantization.gptq import AWQ
from ....ports import Weight
from .packing import rows_at_once, words_for
from .stored import StoredLayer
from .tiles import integer_weight

_OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)


def decode(scheme: AWQ, layer: StoredLayer) -> Weight:
    tensors, name, outputs, inputs, rows = layer
    words, (_, groups) = words_for(outputs, 4), scheme.tile.counts(outputs, inputs)
    codes = _rows(layer.read("qweight", (inputs, words), DType.INT32), range(outputs)[rows])
    zeros = _rows(layer.read("qzeros", (groups, words), DType.INT32), range(outputs))
    scales = tensors.scales(f"{name}.scales", (groups, outputs), scheme.format.scales).T
    return integer_weight(scheme, layer, codes, scales, zeros)


def _rows(packed: Tensor, wanted: range) -> Tensor:
    """uint8, with a row for each wanted output."""
    first, skipped = divmod(wanted.start, 8)
    words = packed[:, first : words_for(wanted.stop, 4)].T.contiguous()
    codes = torch.empty(len(words), 8, len(packed), dtype=torch.uint8)
    step = rows_at_once(8 * len(packed))
    for some, out in zip(words.split(step), codes.split(step), strict=True):
        for nibble, output in enumerate(_OUTPUT_OF_NIBBLE):
            out[:, output] = some >> 4 * nibble
    return codes.bitwise_and_(15).flatten(0, 1)[skipped : skipped + len(wanted)]
