"""Idefics 3 and SmolVLM: an image's tiles in rows, and then all of it as one more."""

import math
from collections.abc import Iterator
from types import MappingProxyType

from ...domain.json_fields import Fields
from ...ports.images import Pixels, Size
from ..config import Config
from ..graph.builder import Scope, Value
from .siglip import Siglip
from .vision import LANCZOS, Grid, Spell

_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
_FENCE, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096


class Idefics3Vision(Siglip):
    processor_defaults = MappingProxyType(
        {
            "resample": LANCZOS,
            "image_mean": 0.5,
            "image_std": 0.5,
            "size": {"longest_edge": 4 * 364},
            "max_image_size": {"longest_edge": 364},
            "do_image_splitting": True,
        }
    )

    def __init__(self, config: Config, processor: Fields) -> None:
        super().__init__(config, processor, "vision_model", _TOWER)
        self.merge_by(config.count("scale_factor", 2), config, "scale_factor")
        self.placeholder = self.image_token = config.count("image_token_id", 128_257, low=0)
        self._edge = self.processor.section("size").count("longest_edge")
        self._splits = self.processor.flag("do_image_splitting")
        if self.processor.section("max_image_size").count("longest_edge") != self.tile_size:
            raise self.processor.refusal("max_image_size", f"must be the tower's {self.tile_size}")

    def projector(self, model: Scope, merged: Value) -> Value:
        return (model / "connector" / "modality_projection").linear("proj", merged, self.text_width)

    def grids(self, size: Size) -> list[Grid]:
        return [self.grid] * (math.prod(self._split(size)) + 1)

    def tiles(self, image: Pixels) -> Iterator[Pixels]:
        side, (columns, rows) = self.tile_size, self._split(image.size)
        image = image.resize(self._fitted(image.size), self.resample)
        if rows:
            image = image.resize((columns * side, rows * side), self.resample)
        for top in range(0, rows * side, side):
            for left in range(0, columns * side, side):
                yield image.crop((left, top, left + side, top + side))
        yield from super().tiles(image)

    def expansion(self, size: Size, spell: Spell) -> str:
        tile, (columns, rows) = spell(self.image_token) * self.max_tokens, self._split(size)
        lines = [
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        return "\n".join([*lines, *[""] * bool(lines), f"{_FENCE}{_WHOLE}{tile}{_FENCE}"])

    def _fitted(self, size: Size) -> Size:
        """Its longer edge is the processor's, and the other is even."""
        long, short = self._edge, _shorter(size, self._edge)
        short = max(1, short + short % 2)
        if long > _LONGEST_EDGE:
            fitted = _oriented(size, long, short)
            long, short = _LONGEST_EDGE, max(1, _shorter(fitted, _LONGEST_EDGE))
        return _oriented(size, long, short)

    def _split(self, size: Size) -> tuple[int, int]:
        """Columns and rows of tiles, or none where the whole is all that there is."""
        fitted, side = self._fitted(size), self.tile_size
        long = -(-max(fitted) // side)
        short = max(1, -(-_shorter(fitted, long * side) // side))
        return _oriented(fitted, long, short) if self._splits and long > 1 else (0, 0)


def _shorter(size: Size, longer: int) -> int:
    """The other edge at that aspect ratio, rounded as transformers' arithmetic does."""
    ratio = size[0] / size[1]
    return int(longer / ratio if ratio >= 1 else longer * ratio)


def _oriented(like: Size, long: int, short: int) -> Size:
    return (long, short) if like[0] >= like[1] else (short, long)
