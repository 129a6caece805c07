"""The IQ types whose indices name runs of 4 or 8 weights. The `gguf` package has the codebooks.

A weight is `scale * (2 * n + 1) * level`, where n is a few bits of its group's.
"""

import functools
from collections.abc import Callable

import numpy as np

from .....domain.model.quantization.gguf import SCHEMES
from .fields import Array, Decoded, half, split, unpack

# Seven signs are stored, and the eighth makes the number of negative weights even.
_WITH_PARITY = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)


def iq2_xxs(blocks: Array) -> Decoded:
    scale, groups = split(blocks, 2, 64)
    indices, words = (each.reshape(-1, 32) for each in split(groups.reshape(-1, 8), 4, 4))
    signs, numbers = _signs_and_numbers(words)
    return _decoded(_signed("IQ2_XXS", indices, signs), _wide(scale) / 8, numbers)


def iq2_xs(blocks: Array) -> Decoded:
    scale, runs, numbers = split(blocks, 2, 64, 8)
    words = runs.view("<u2")
    codes = _signed("IQ2_XS", words & 511, _WITH_PARITY[words >> 9])
    return _decoded(codes, _wide(scale) / 8, unpack(numbers, 4))


def iq2_s(blocks: Array) -> Decoded:
    scale, low, signs, high, numbers = split(blocks, 2, 32, 32, 8, 8)
    codes = _signed("IQ2_S", _joined(low, unpack(high, 2)), signs)
    return _decoded(codes, _wide(scale) / 8, unpack(numbers, 4))


def iq3_xxs(blocks: Array) -> Decoded:
    scale, indices, words = split(blocks, 2, 64, 32)
    signs, numbers = _signs_and_numbers(words)
    return _decoded(_signed("IQ3_XXS", indices, signs), _wide(scale) / 4, numbers)


def iq3_s(blocks: Array) -> Decoded:
    scale, low, high, signs, numbers = split(blocks, 2, 64, 8, 32, 4)
    codes = _signed("IQ3_S", _joined(low, unpack(high, 1)), signs)
    return _decoded(codes, half(scale), unpack(numbers, 4))


def iq1_s(blocks: Array) -> Decoded:
    scale, low, groups = split(blocks, 2, 32, 16)
    words = groups.view("<u2")
    high = _numbers(words, 3) | (words >> 15).repeat(4, 1) << 3
    return _decoded(_ternary(_joined(low, high)), _wide(scale) / 8, words >> 12 & 7)


def iq1_m(blocks: Array) -> Decoded:
    low, high, groups = split(blocks, 32, 16, 8)
    words = groups.view("<u2")
    # The scale's four nibbles top the four words.
    scale = ((words >> 12) << np.arange(0, 16, 4)).sum(1, keepdims=True).astype("<u2")
    return _decoded(_ternary(_joined(low, unpack(high, 4))), _wide(scale) / 8, _numbers(words, 3))


def _decoded(codes: Array, scales: Array, numbers: Array) -> Decoded:
    return Decoded(codes, scales, subscales=(2 * numbers + 1).astype(np.uint8))


def _wide(scale: Array) -> Array:
    return half(scale).astype(np.float32)


def _joined(low: Array, high: Array) -> Array:
    joined: Array = low | high.astype(np.uint16) << 8
    return joined


def _numbers(words: Array, bits: int) -> Array:
    """The lowest four in each word."""
    shifts = np.arange(0, 4 * bits, bits, dtype=words.dtype)
    numbers: Array = words[:, :, None] >> shifts & (1 << bits) - 1
    return numbers.reshape(-1, 4 * words.shape[1])


def _signs_and_numbers(field: Array) -> tuple[Array, Array]:
    words = field.view("<u4")
    return _WITH_PARITY[_numbers(words, 7)], words >> 28


def _signed(name: str, indices: Array, signs: Array) -> Array:
    codes: Array = _codebook(name).take(indices, 0).reshape(-1, 256) | unpack(signs, 1) * 8
    return codes


def _ternary(indices: Array) -> Array:
    return _codebook("IQ1_S").take(indices, 0).reshape(-1, 256)


@functools.cache
def _codebook(name: str) -> Array:
    """The 4-bit codes of each run."""
    import gguf.quants

    quant = getattr(gguf.quants, name)
    quant.init_grid()
    runs = quant.grid.reshape(quant.grid_shape)
    if name == "IQ1_S":  # an index's top bit shifts its run by an eighth, up or down
        runs = np.vstack([8 * runs + 1, 8 * runs - 1])
    codes: Array = (runs[:, :, None] == np.array(SCHEMES[name].format.levels)).argmax(2)
    return codes.astype(np.uint8)


DECODERS: dict[str, Callable[[Array], Decoded]] = {
    each.__name__.upper(): each for each in (iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s)
}
