"""The shapes of the recurrent ops, and how each lays out its state.

KV transfer moves these pieces between devices, so every adapter keeps to the layouts.
"""

import math

import attrs

from ..checks import whole_number
from ..errors import HexinferError
from .state import StateSpec

_LONGEST_SPAN = 128


@attrs.frozen(kw_only=True)
class ConvSpec:
    """A causal convolution of each channel with its own `taps` weights.

    Piece `p` of its state is [taps - 1, span]: the last inputs, oldest first, of the `span`
    channels from `p * span` on.
    """

    channels: int
    taps: int
    silu: bool = False

    def __attrs_post_init__(self) -> None:
        whole_number("A convolution's channels", self.channels, 1)
        whole_number("A convolution's kernel size", self.taps, 2)

    @property
    def span(self) -> int:
        return math.gcd(self.channels, _LONGEST_SPAN)

    @property
    def state(self) -> StateSpec:
        return StateSpec(self.channels // self.span, (self.taps - 1) * self.span)


@attrs.frozen(kw_only=True)
class ScanSpec:
    """Heads that each keep a matrix, which keys write and queries read.

    Piece `h` of the state is head `h`'s [key_size, value_size]. Mamba-2 calls the queries C, the
    keys B, the values x, the key heads groups, and the key size the state size.
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    tiled: bool = False
    """Head `h` takes key head `h % key_heads`, as in GGUF. Else neighbours share a key head."""

    def __attrs_post_init__(self) -> None:
        sizes = (self.heads, self.key_heads, self.key_size, self.value_size)
        if min(sizes) < 1 or self.heads % self.key_heads:
            raise HexinferError(
                f"A recurrent layer's sizes must be positive, and its key heads or groups divide "
                f"its heads: {self}. Check the model's config."
            )

    def key_head(self, head: int) -> int:
        return head % self.key_heads if self.tiled else head // (self.heads // self.key_heads)

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.heads * self.value_size

    @property
    def state(self) -> StateSpec:
        return StateSpec(self.heads, self.key_size * self.value_size)
