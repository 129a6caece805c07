"""GGUF's quantised tensors."""

import numpy as np
import torch

from .....domain.dtypes import DType
from .....domain.errors import HexinferError
from .....domain.model.quantization.gguf import GGMLBlocks
from .....ports import Groups, Weight
from ..stored import StoredLayer
from . import blocks, codebooks
from .fields import Array

_DECODERS = blocks.DECODERS | codebooks.DECODERS
# So that the temporaries stay in cache, and a large tensor needs no large ones.
_WEIGHTS_AT_ONCE = 1 << 19


def decode(scheme: GGMLBlocks, layer: StoredLayer) -> Weight:
    shape = (layer.outputs, scheme.type.bytes_of(layer.inputs))
    stored = layer.tensors.read(f"{layer.name}.weight", shape, DType.UINT8)[layer.rows].numpy()
    step = max(1, _WEIGHTS_AT_ONCE // layer.inputs)
    whole: dict[str, Array] = {}
    # Once even for no rows, which gives the shapes.
    for start in range(0, len(stored) or 1, step):
        run = stored[start : start + step].reshape(-1, scheme.type.size)
        for name, part in _DECODERS[scheme.type.name](run)._asdict().items():
            if part is None:
                continue
            if part.dtype.kind == "f" and not np.isfinite(part).all():
                raise HexinferError(
                    f"{layer.name} has {name} that are not finite, so the GGUF file is damaged. "
                    "Fetch it again."
                )
            width = layer.inputs // scheme.type.block * part.shape[1]
            if name not in whole:
                whole[name] = np.empty((len(stored), width), part.dtype)
            whole[name][start : start + step] = part.reshape(-1, width)
    parts = {name: torch.from_numpy(each) for name, each in whole.items()}
    return Weight(values=parts.pop("codes"), groups=Groups(format=scheme.format, **parts))  # type: ignore[arg-type]
