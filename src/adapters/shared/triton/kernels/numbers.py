"""Arithmetic that several kernels share."""

import triton
import triton.language as tl

# A float32 this large has no fraction, so adding it rounds to the nearest, ties to even.
_WHOLE = tl.constexpr(1.5 * 2**23)


@triton.jit
def nearest(x):
    """For an int8: whatever is far outside its range stays outside."""
    return (tl.minimum(tl.maximum(x, -512.0), 512.0) + _WHOLE) - _WHOLE


@triton.jit
def step_size(span, steps: tl.constexpr):
    """A quantisation scale. Plain division is only approximate on a GPU."""
    scale = tl.div_rn(span, steps)
    return tl.where(scale == 0, 1.0, scale)


@triton.jit
def inverse_rms(squares, width: tl.constexpr, eps):
    return tl.div_rn(1.0, tl.sqrt_rn(squares / width + eps))


@triton.jit
def gated(gate, up):
    return gate / (1 + tl.exp(-gate)) * up


@triton.jit
def clamp_index(index, size):
    return tl.minimum(tl.maximum(index, 0), size - 1)
