"""Qwen3.5: one tile of about the image's own size, whose tokens keep their rows and columns."""

import math
from types import MappingProxyType

import numpy as np

from ...domain.json_fields import Fields
from ...ports import Activation
from ...ports.images import Size
from ..config import Config
from ..graph.builder import Scope, Value, activate
from ..layers.encoder import rotate, ungated_activation, varlen_attention
from .patches import axial_angles
from .vision import BICUBIC, ROPE, Floats, Grid, Indices, Spell, Vision

_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
_EPS = 1e-6
# The published limit is 16,384, whose buffers would take gigabytes. `max_pixels` overrules this.
_USUAL_MAX_TOKENS = 4096


class Qwen35Vision(Vision):
    processor_defaults = MappingProxyType(
        {
            "resample": BICUBIC,
            "image_mean": (0.48145466, 0.4578275, 0.40821073),
            "image_std": (0.26862954, 0.26130258, 0.27577711),
            "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
            "min_pixels": None,
            "max_pixels": None,
        }
    )
    renames = (("visual.", "model.visual."), ("model.visual.", "model.visual."))

    def __init__(self, config: Config, processor: Fields) -> None:
        super().__init__(config, processor)
        self.config = own = Config(config.section("vision_config"), _TOWER)
        self.width, self.patch_size = own.hidden_size, own.count("patch_size")
        self.merge, self.frames = own.count("spatial_merge_size"), own.count("temporal_patch_size")
        self.head_size = self.width // own.count("num_heads")
        self._start, self._end, self.image_token = (
            config.count(f"{name}_token_id", 248_000 + usual)
            for name, usual in (("vision_start", 53), ("vision_end", 54), ("image", 56))
        )
        self.placeholder = self.image_token
        self._theta = own.section("rope_parameters").number("rope_theta", 10_000)
        places = own.count("num_position_embeddings")
        self.position_table = ("model.visual.pos_embed.weight", (places, self.width))
        area, size = (self.patch_size * self.merge) ** 2, self.processor.section("size")
        usual = min(size.count("longest_edge", area * _USUAL_MAX_TOKENS), area * _USUAL_MAX_TOKENS)
        self._most = self.processor.count("max_pixels", usual, low=area)
        self._least = self.processor.count("min_pixels", size.count("shortest_edge", area))
        self.max_tokens = self._most // area
        self.rope_axes = _rope_axes(config.section("text_config"))
        if own.raw("deepstack_visual_indexes"):
            raise own.refusal("deepstack_visual_indexes", "must be empty")
        if self.head_size % 4:
            raise own.refusal("num_heads", "must leave heads of a multiple of 4")

    def tower(self, model: Scope, patches: Value, positions: Value) -> Value:
        config, tower, width, size = self.config, model / "visual", self.width, self.head_size
        activation = ungated_activation(config, "gelu_pytorch_tanh")
        x = self.convolution(tower / "patch_embed", "proj", patches, video=True) + positions
        for block in tower.layers(config.count("depth"), "blocks"):
            attention, mlp = block / "attn", block / "mlp"
            h = block.layer_norm("norm1", x, _EPS)
            q, k, v = attention.stacked_linear("qkv", h, [width] * 3, bias=True)
            h = varlen_attention(rotate(q, size, ROPE), rotate(k, size, ROPE), v, size)
            x += attention.linear("proj", h, width, bias=True)
            h = block.layer_norm("norm2", x, _EPS)
            h = mlp.linear("linear_fc1", h, config.intermediate_size, bias=True)
            x += mlp.linear("linear_fc2", activate(h, activation), width, bias=True)
        return (tower / "merger").layer_norm("norm", x, _EPS)

    def projector(self, model: Scope, merged: Value) -> Value:
        merger = model / "visual" / "merger"
        h = activate(merger.linear("linear_fc1", merged, merged.width, bias=True), Activation.GELU)
        return merger.linear("linear_fc2", h, self.text_width, bias=True)

    def grids(self, size: Size) -> list[Grid]:
        (width, height), side = size, self.patch_size * self.merge
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self._most:
            shrink = math.sqrt(height * width / self._most)
            rows, columns = (max(1, math.floor(each / shrink / side)) for each in (height, width))
        elif rows * columns * side**2 < self._least:
            grow = math.sqrt(self._least / (height * width))
            rows, columns = (math.ceil(each * grow / side) for each in (height, width))
        # Rounding up, as for a thin strip, may pass the limit.
        short = min(rows, columns, math.isqrt(self.max_tokens))
        long = min(max(rows, columns), self.max_tokens // short)
        return [Grid(short, long) if rows < columns else Grid(long, short)]

    def position_embeddings(self, table: Floats, rows: Indices, columns: Indices) -> Floats:
        """The table is a square, stretched bilinearly over the tile."""
        side = math.isqrt(len(table))
        square = table[: side**2].reshape(side, side, -1)
        for count in (rows.max() + 1, columns.max() + 1):
            at = np.arange(count, dtype=np.float32) * (side - 1) / np.float32(max(count - 1, 1))
            low, share = at.astype(np.intp), (at % 1)[:, None, None]
            square = square[low] * (1 - share) + square[np.minimum(low + 1, side - 1)] * share
            square = square.swapaxes(0, 1)
        return square[rows, columns]

    def angles(self, rows: Indices, columns: Indices) -> Floats:
        return axial_angles(self._theta, self.head_size, rows, columns)

    def expansion(self, size: Size, spell: Spell) -> str:
        return spell(self.image_token) * self.grids(size)[0].tokens

    def marker(self, spell: Spell) -> str:
        return "".join(map(spell, (self._start, self.placeholder, self._end)))


def _rope_axes(text: Fields) -> tuple[int, ...]:
    """The three take turns, until rows and columns have had their sections."""
    rope = text.section("rope_scaling") or text.section("rope_parameters")
    sections = rope.counts("mrope_section") or (11, 11, 10)
    if len(sections) != 3:
        raise rope.refusal("mrope_section", "must list 3 numbers")
    pairs = range(3 * max(sections))
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs)
