"""Codes that are packed into whole words, from the lowest bit up."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 20


def words_for(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def rows_at_once(codes: int) -> int:
    """Few enough rows of so many codes that the temporaries stay in cache."""
    return max(1, _CHUNK // codes)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as uint8. A code may straddle bytes and words."""
    stream = packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)
    if bits == 8:
        return stream[:, :count]
    codes, step = torch.empty(len(packed), count, dtype=torch.uint8), rows_at_once(count)
    for rows, out in zip(stream.split(step), codes.split(step), strict=True):
        out.copy_(_widened(rows, bits)[:, :count])
    return codes


def _widened(stream: Tensor, bits: int) -> Tensor:
    """Reads the fewest bytes that hold whole codes as a number, and gives each code a byte."""
    size, codes = (each // math.gcd(bits, 8) for each in (bits, 8))
    runs = pad(stream, (0, -stream.shape[1] % size)).unflatten(1, (-1, size))
    number = runs[..., 0].to(_WORDS[codes])
    for byte in range(1, size):
        number |= runs[..., byte].to(number.dtype) << 8 * byte
    mask = (1 << bits) - 1
    wide: Tensor = number & mask
    for code in range(1, codes):
        wide |= (number << (8 - bits) * code).bitwise_and_(mask << 8 * code)
    return wide.view(torch.uint8)
