"""The types that have a code for each weight. Bytes wrap, so `- 32` gives an int8's bits."""

from collections.abc import Callable

import numpy as np

from .fields import Array, Decoded, half, split, unpack


def q4_0(blocks: Array) -> Decoded:
    scale, codes = split(blocks, 2, 16)
    return Decoded(unpack(codes, 4, 16), half(scale))


def q4_1(blocks: Array) -> Decoded:
    scale, added, codes = split(blocks, 2, 2, 16)
    return Decoded(unpack(codes, 4, 16), half(scale), -half(added))


def q5_0(blocks: Array) -> Decoded:
    scale, high, low = split(blocks, 2, 4, 16)
    return Decoded(unpack(low, 4, 16) | unpack(high, 1) * 16, half(scale))


def q5_1(blocks: Array) -> Decoded:
    scale, added, high, low = split(blocks, 2, 2, 4, 16)
    return Decoded(unpack(low, 4, 16) | unpack(high, 1) * 16, half(scale), -half(added))


def q8_0(blocks: Array) -> Decoded:
    scale, levels = split(blocks, 2, 32)
    return Decoded(levels ^ 128, half(scale))


def q2_k(blocks: Array) -> Decoded:
    groups, codes, scale, minimum = split(blocks, 16, 64, 2, 2)
    return Decoded(unpack(codes, 2, 32), half(scale), half(minimum), groups & 15, groups >> 4)


def q3_k(blocks: Array) -> Decoded:
    high, low, groups_low, groups_high, scale = split(blocks, 32, 64, 8, 4, 2)
    subscales = (unpack(groups_low, 4, 8) | unpack(groups_high, 2, 4) * 16) - 32
    return Decoded(unpack(low, 2, 32) | unpack(high, 1, 32) * 4, half(scale), subscales=subscales)


def q4_k(blocks: Array) -> Decoded:
    scale, minimum, *groups, codes = split(blocks, 2, 2, 4, 4, 4, 128)
    return Decoded(unpack(codes, 4, 32), half(scale), half(minimum), *_six_bits(*groups))


def q5_k(blocks: Array) -> Decoded:
    scale, minimum, *groups, high, low = split(blocks, 2, 2, 4, 4, 4, 32, 128)
    codes = unpack(low, 4, 32) | unpack(high, 1, 32) * 16
    return Decoded(codes, half(scale), half(minimum), *_six_bits(*groups))


def q6_k(blocks: Array) -> Decoded:
    low, high, subscales, scale = split(blocks, 128, 64, 16, 2)
    return Decoded(unpack(low, 4, 64) | unpack(high, 2, 32) * 16, half(scale), subscales=subscales)


def iq4_xs(blocks: Array) -> Decoded:
    scale, groups_high, groups_low, codes = split(blocks, 2, 2, 4, 128)
    subscales = (unpack(groups_low, 4) | unpack(groups_high, 2) * 16) - 32
    return Decoded(unpack(codes, 4, 16), half(scale), subscales=subscales)


def mxfp4(blocks: Array) -> Decoded:
    exponent, codes = split(blocks, 1, 16)
    return Decoded(unpack(codes, 4, 16), subscales=exponent)


def _six_bits(scales: Array, minimums: Array, rest: Array) -> tuple[Array, Array]:
    """Four groups' numbers have a byte each, whose top two bits finish the other four's nibbles."""
    return (
        np.hstack([scales & 63, rest & 15 | (scales >> 6) * 16]),
        np.hstack([minimums & 63, rest >> 4 | (minimums >> 6) * 16]),
    )


DECODERS: dict[str, Callable[[Array], Decoded]] = {
    each.__name__.upper(): each
    for each in (q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_xs, mxfp4)
} | {"IQ4_NL": q4_0}
