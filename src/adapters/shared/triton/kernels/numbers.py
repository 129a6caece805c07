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
def int8_code(x, zero):
    """`nearest(x) + zero`, saturated. The sum's lowest byte saves a slow conversion."""
    whole = tl.clamp(x, -128.0 - zero, 127.0 - zero) + _WHOLE
    return (whole.to(tl.int32, bitcast=True) + tl.cast(zero, tl.int32)).to(tl.int8)


@triton.jit
def peak(x):
    """The largest magnitude, or NaN if there is one. A warp finds it in one instruction."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def step_size(span, steps: tl.constexpr):
    """A quantisation scale. Plain division is only approximate on a GPU."""
    scale = tl.div_rn(span, steps)
    return tl.where(scale == 0, 1.0, scale)


@triton.jit
def inverse_rms(squares, width: tl.constexpr, eps):
    return tl.div_rn(1.0, tl.sqrt_rn(squares / width + eps))


@triton.jit
def gated(gate, up, GELU: tl.constexpr, CLAMP: tl.constexpr = None):
    """Each is the gate times a sigmoid: GELU's (1 + tanh(z)) / 2 is the sigmoid of 2z."""
    if CLAMP is not None:
        # Comparing keeps a NaN, which a minimum would drop.
        gate = tl.where(gate > CLAMP.limit, CLAMP.limit, gate)
        up = tl.where(up > CLAMP.limit, CLAMP.limit, tl.where(up < -CLAMP.limit, -CLAMP.limit, up))
        z, up = gate * CLAMP.alpha, up + 1
    else:
        z = gate * (1.59576912 + 0.0713548163 * gate * gate) if GELU else gate
    return gate / (1 + tl.exp(-z)) * up


@triton.jit
def softcap(x, cap):
    """cap * tanh(x / cap). Near 0 the quotient would cancel, so the series takes over."""
    t = x * (1 / cap)
    square = t * t
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(tl.abs(t) > 0.3, cap - 2 * cap / (tl.exp(t + t) + 1), x * series)


@triton.jit
def clamp_index(index, size):
    return tl.minimum(tl.maximum(index, 0), size - 1)
