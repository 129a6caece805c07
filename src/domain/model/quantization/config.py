"""Reading a checkpoint's `quantization_config`."""

import re
from collections.abc import Callable, Mapping

from ...errors import HexinferError
from ...json_fields import Fields
from ..nearest import nearest_format
from .compressed_tensors import read_compressed_tensors
from .fp8 import read_fp8
from .gguf import read_gguf
from .gptq import read_awq, read_gptq
from .mxfp4 import read_mxfp4
from .schemes import UNQUANTIZED, Quantization, expression

_READERS: Mapping[str, Callable[[Fields], Quantization]] = {
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "awq": read_awq,
    "gptq": read_gptq,
    "mxfp4": read_mxfp4,
    "gguf": read_gguf,
}
STORED_METHODS = tuple(_READERS)


def read_quantization(config: Fields) -> Quantization:
    if not config:
        return UNQUANTIZED
    method = config.text("quant_method", "unnamed")
    if method not in _READERS:
        raise HexinferError(
            f"The checkpoint is quantised with {method}, and hexinfer reads {', '.join(_READERS)}. "
            + nearest_format(config)
        )
    quantization = _READERS[method](config)
    for pattern in (*quantization.ignore, *(target for target, _ in quantization.targets)):
        try:
            expression(pattern)
        except re.error as error:
            raise HexinferError(f"{config.source} has a bad pattern {pattern}: {error}.") from None
    return quantization
