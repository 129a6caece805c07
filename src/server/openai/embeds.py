"""`prompt_embeds` on the wire: base64 of a safetensors or .npy file. Nothing is unpickled."""

import base64
import io
import math

import numpy as np

from ..http.errors import ApiError

_FORMATS = "Send base64 of a safetensors file with one tensor, or of a .npy file."
# torch.save writes a zip of pickles, and once wrote bare ones.
_PICKLES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")


def decode_embeds(text: str) -> object:
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        raise _refusal("is not base64") from None
    if data.startswith(_PICKLES):
        raise _refusal("comes from torch.save, which is pickle, and is never loaded")
    try:
        return _from_npy(data) if data.startswith(b"\x93NUMPY") else _from_safetensors(data)
    except Exception:  # each parser has many ways to say that a file is damaged
        raise _refusal("cannot be read as one array of numbers") from None


def _from_npy(data: bytes) -> object:
    # np.load would first allocate whatever the header claims.
    file, npy = io.BytesIO(data), np.lib.format
    first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, by_columns, dtype = read_header(file)
    values = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    return values.reshape(shape, order="F" if by_columns else "C")


def _from_safetensors(data: bytes) -> object:
    from safetensors.torch import load

    (tensor,) = load(data).values()
    return tensor


def _refusal(fault: str) -> ApiError:
    return ApiError(400, f"prompt_embeds {fault}. {_FORMATS}", "prompt_embeds")
