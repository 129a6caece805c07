"""A copy between a corner of a matrix of words on the device, and dense pinned memory."""

import triton
import triton.language as tl

SPAN = tl.constexpr(512)


@triton.jit(do_not_specialize=["address", "words", "columns", "stride"])
def copy_corner(address: tl.int64, words, columns, matrix, stride, UP: tl.constexpr):
    """Pinned memory has the same `address` on the host and on the device."""
    at = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    pinned = address.to(tl.pointer_type(tl.int32)) + at
    own = matrix + (at // columns).to(tl.int64) * stride + at % columns
    if UP:
        tl.store(own, tl.load(pinned, at < words), at < words)
    else:
        tl.store(pinned, tl.load(own, at < words), at < words)
