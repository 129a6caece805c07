"""NVIDIA's instructions on the parts of a word."""

import triton
import triton.language as tl


@triton.jit
def _ternary(NAME: tl.constexpr, a, b, c):
    return tl.inline_asm_elementwise(
        NAME + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def pick_bytes(a, b, nibbles):
    """Each of four nibbles names one of the 8 bytes. With its top bit, it takes only the sign."""
    return _ternary("prmt.b32", a, b, nibbles)


@triton.jit
def fma_pairs(a, b, c, DTYPE: tl.constexpr):
    """Each word is two 16-bit floats."""
    return _ternary("fma.rn.bf16x2" if DTYPE.is_bf16() else "fma.rn.f16x2", a, b, c)


@triton.jit
def twice(x, DTYPE: tl.constexpr):
    """A float32, rounded into both halves of a word."""
    NAME: tl.constexpr = "cvt.rn.bf16x2.f32" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32"
    return tl.inline_asm_elementwise(
        NAME + " $0, $1, $1;", "=r,r", [x], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def widen_e4m3(pair):
    """Two e4m3 in an int16, as two float16 in a word."""
    return tl.inline_asm_elementwise(
        "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [pair], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def dot_quad(first, second, quad, total):
    """Adds four int16, two in each word, times four uint8."""
    return _ternary(
        "dp2a.hi.s32.u32", second, quad, _ternary("dp2a.lo.s32.u32", first, quad, total)
    )
