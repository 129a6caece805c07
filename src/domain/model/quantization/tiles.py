"""What the safetensors encodings share: a scale for each tile of a layer's weights."""

from typing import NamedTuple

import attrs

from ...checks import whole_number
from ...dtypes import DType
from ...json_fields import Fields
from ..groups import INPUT_GROUP, GroupFormat, Offsets, span_for
from .schemes import Encoded


class Tile(NamedTuple):
    """The weights that share a scale. 0 stands for all of a layer's outputs or inputs."""

    outputs: int
    inputs: int

    def counts(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The tiles down and across a layer. The last of each may be short."""
        return -(-outputs // (self.outputs or outputs)), -(-inputs // (self.inputs or inputs))


PER_TENSOR, PER_CHANNEL = Tile(0, 0), Tile(1, 0)


@attrs.frozen(kw_only=True)
class Tiled(Encoded):
    """Its format has the usual type of scales, for the plan. The decoder keeps the file's own."""

    tile: Tile


def integer_format(bits: int, tile: Tile, *, symmetric: bool, scales: DType) -> GroupFormat:
    return GroupFormat(
        bits=bits,
        signed=symmetric,
        group=span_for(tile.inputs),
        scales=scales,
        offsets=None if symmetric else Offsets.ZERO_POINTS,
    )


def read_group(config: Fields, default: int | None = None, *, unit: int = 16) -> Tile:
    """`group_size`, where -1 is the whole of each output."""
    size = config.count("group_size", default, low=-1)
    if size != -1 and (not size or size % unit):
        raise config.refusal("group_size", f"must be a multiple of {unit}, or -1")
    return Tile(1, max(size, 0))


def read_block(config: Fields, key: str) -> Tile:
    sizes = config.raw(key)
    if not isinstance(sizes, list | tuple) or len(sizes) != len(Tile._fields):
        raise config.refusal(key, "must list a block's outputs and inputs")
    tile = Tile(*(whole_number(f"{config.source}: {key}", size, 1) for size in sizes))
    if tile.inputs % INPUT_GROUP:
        raise config.refusal(key, f"must span a multiple of {INPUT_GROUP} inputs")
    return tile
