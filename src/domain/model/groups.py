"""The format that kernels read for 2- to 8-bit and FP8 weights: codes, with scales for groups.

Every encoding that a file may use becomes one of these without any weight changing its value.
"""

from enum import StrEnum

import attrs

from ..dtypes import DType
from ..errors import HexinferError

INPUT_GROUP = 32
"""Inputs that share a scale, where a kernel quantises them to int8."""
LARGEST_BLOCK = 256
_SPANS = (16, 32, 64, 128, LARGEST_BLOCK)


class Subscales(StrEnum):
    """The type of the one byte that scales each group of a block."""

    INT8 = "int8"
    E4M3 = "e4m3"
    E8M0 = "e8m0"
    """2 ** (byte - 128), which is half of OCP's: its levels are doubled to be whole."""


class Offsets(StrEnum):
    """What is taken from each weight of a group."""

    MINIMUMS = "minimums"
    """`minimums[block]`, times `subminimums[group]` if the format has subscales."""
    ZERO_POINTS = "zero points"
    """The group's scale times `subminimums[group]`."""


@attrs.frozen(kw_only=True)
class GroupFormat:
    """`weight = scales[block] * subscales[group] * level(code) - offset[group]`, in float32.

    Groups and blocks are runs of one output's inputs, and the last may be short. A scale that a
    file gives to more than `LARGEST_BLOCK` inputs is repeated.
    """

    bits: int
    signed: bool = False
    """A level is its code less `2 ** (bits - 1)`, and not the code itself."""
    levels: tuple[int, ...] = ()
    """Or the one of these 16 int8 values that a 4-bit code names."""
    fp8: bool = False
    """Or the 8-bit code read as e4m3."""
    group: int = 32
    block: int = attrs.field(default=attrs.Factory(lambda self: self.group, takes_self=True))
    scales: DType | None = DType.FLOAT16
    """A float type, which is also that of the minimums. None if subscales are all that it has."""
    subscales: Subscales | None = None
    offsets: Offsets | None = None

    def __attrs_post_init__(self) -> None:
        plain = not (self.signed or self.levels or self.fp8)
        rules = {
            "2 to 6 bits, or 8": self.bits in (2, 3, 4, 5, 6, 8),
            "one kind of level": self.signed + bool(self.levels) + self.fp8 <= 1,
            "16 int8 levels for 4 bits": not self.levels
            or (
                (self.bits, len(self.levels)) == (4, 16)
                and all(-128 <= level <= 127 for level in self.levels)
            ),
            f"groups and blocks of {_SPANS}": {self.group, self.block} <= set(_SPANS),
            "subscales if a block has several groups": self.block == self.group
            or (self.block > self.group and self.subscales is not None),
            "scales in a float type": self.scales in (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)
            or (self.scales is None and self.subscales is not None and not self.offsets),
            "plain codes beside offsets": plain or not self.offsets,
            "8 bits and one level of scales for FP8": not self.fp8
            or (self.bits == 8 and self.group >= INPUT_GROUP and not self.subscales),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise HexinferError(f"A group format must have {broken[0]}: {self}.")

    @property
    def zero(self) -> int:
        return 1 << (self.bits - 1) if self.signed else 0

    @property
    def has_minimums(self) -> bool:
        return self.offsets is Offsets.MINIMUMS

    @property
    def has_subminimums(self) -> bool:
        return self.offsets is Offsets.ZERO_POINTS or (self.has_minimums and bool(self.subscales))

    def row_bytes(self, inputs: int) -> int:
        """What one output's weights take, packed."""
        padded = -(-inputs // INPUT_GROUP) * INPUT_GROUP
        blocks, groups = -(-padded // self.block), -(-padded // self.group)
        floats = (1 + self.has_minimums) * self.scales.size if self.scales else 0
        small = bool(self.subscales) + self.has_subminimums
        return padded * self.bits // 8 + blocks * floats + groups * small


DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = GroupFormat(bits=4, levels=DOUBLED_E2M1, scales=None, subscales=Subscales.E8M0)


def span_for(inputs_per_scale: int) -> int:
    """The group that holds a file's scale for each so many inputs. 0 if none does."""
    return max((span for span in _SPANS if inputs_per_scale % span == 0), default=0)
