"""Reading a checkpoint's `quantization_config`."""

from collections.abc import Callable, Mapping

from ...errors import HexinferError
from ...json_fields import Fields
from .compressed_tensors import read_compressed_tensors
from .schemes import UNQUANTIZED, Quantization

_READERS: Mapping[str, Callable[[Fields], Quantization]] = {
    "compressed-tensors": read_compressed_tensors,
}
STORED_METHODS = tuple(_READERS)


def read_quantization(config: Fields) -> Quantization:
    if not config:
        return UNQUANTIZED
    method = config.text("quant_method", "unnamed")
    if method not in _READERS:
        raise HexinferError(
            f"The checkpoint is quantised with {method}, and hexinfer reads {', '.join(_READERS)}. "
            "Use one of those, or the float model with --quantization w8a8, w4a8 or fp8."
        )
    return _READERS[method](config)
