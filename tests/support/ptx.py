"""The few NVIDIA instructions that the kernels hold, for Triton's interpreter, which has none."""

from functools import partial

import numpy as np
import torch


def _part(words, index, dtype):
    size = np.dtype(dtype).itemsize
    return (words >> 8 * size * index).astype(dtype)


def _prmt(a, b, nibbles):
    both = a.view(np.uint32).astype(np.int64) | b.astype(np.int64) << 32
    picks = [nibbles >> 4 * place & 15 for place in range(4)]
    assert not any((pick & 8).any() for pick in picks), "That would copy a sign."
    return sum((both >> 8 * pick & 255) << 8 * place for place, pick in enumerate(picks))


def _dp2a(first, a, b, c):
    terms = (_part(a, i, np.int16).astype(np.int64) * _part(b, first + i, np.uint8) for i in (0, 1))
    return c + sum(terms)


def _word(low, high, dtype):
    return torch.stack((low, high), -1).to(dtype).view(torch.int32)[..., 0].numpy()


def _fma(dtype, *words):
    a, b, c = (
        torch.tensor(np.ascontiguousarray(w)).view(-1, 1).view(dtype).double() for w in words
    )
    return _word(*(a * b + c).unbind(1), dtype).reshape(words[0].shape)


def _cvt(dtype, x):
    return _word(torch.tensor(x), torch.tensor(x), dtype)


def _widen(pairs):
    return _word(
        *torch.tensor(pairs)[..., None].contiguous().view(torch.float8_e4m3fn).float().unbind(-1),
        torch.float16,
    )


_INSTRUCTIONS = {
    "cvt.rn.f16x2.e4m3x2": _widen,
    "prmt.b32": _prmt,
    "dp2a.lo.s32.u32": partial(_dp2a, 0),
    "dp2a.hi.s32.u32": partial(_dp2a, 2),
    "fma.rn.f16x2": partial(_fma, torch.float16),
    "cvt.rn.f16x2.f32": partial(_cvt, torch.float16),
}


def emulate_ptx(monkeypatch):
    """It also rounds to e4m3 as a GPU does, which the interpreter gets wrong."""
    from types import SimpleNamespace

    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def run(builder, asm, constraints, values, types, is_pure, pack):
        words = _INSTRUCTIONS[asm.split()[0]](*(value.data for value in values))
        return SimpleNamespace(get_result=lambda _: TensorHandle(words.astype(np.int32), tl.int32))

    def convert(builder, source, to, rounding):
        if to.scalar != tl.float8e4nv:
            return own(builder, source, to, rounding)
        codes = torch.tensor(source.data).clamp(-448, 448).to(torch.float8_e4m3fn)
        return TensorHandle(codes.view(torch.uint8).numpy(), to.scalar)

    own = InterpreterBuilder.create_fp_to_fp
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", run)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_to_fp", convert)
