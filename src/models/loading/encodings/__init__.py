"""From the tensors that a file stores for a quantised layer to codes and scales.

Each module has the `decode` of one subclass of `Encoded`, which names it in `decoder`.
"""

import importlib

from ....domain.model.quantization.schemes import Encoded
from ....ports import Weight
from .stored import StoredLayer


def decode(scheme: Encoded, layer: StoredLayer) -> Weight:
    module = importlib.import_module(f".{scheme.decoder}", __name__)
    weight: Weight = module.decode(scheme, layer)
    return weight
