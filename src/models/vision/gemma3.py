"""Gemma 3: one square tile, pooled, whose tokens attend to each other."""

import math
from types import MappingProxyType

from ...domain.json_fields import Fields
from ...domain.model.vision import Bidirectional
from ...ports.images import Size
from ..config import Config
from ..graph.builder import Scope, Value
from ..layers.encoder import pool
from .siglip import Siglip
from .vision import BILINEAR, Spell

_TOWER = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}


class Gemma3Vision(Siglip):
    processor_defaults = MappingProxyType(
        {
            "resample": BILINEAR,
            "image_mean": 0.5,
            "image_std": 0.5,
            "size": {"height": 224, "width": 224},
            "do_pan_and_scan": False,
        }
    )
    renames = tuple(
        (f"{outer}{stored}.", f"model.{stored.partition('.')[0]}.")
        for outer in ("", "model.")
        for stored in ("vision_tower.vision_model", "vision_tower", "multi_modal_projector")
    )
    bidirectional = Bidirectional.ALL

    def __init__(self, config: Config, processor: Fields) -> None:
        super().__init__(config, processor, "vision_tower", _TOWER)
        key = "mm_tokens_per_image"
        self.merge_by(self.side // math.isqrt(config.count(key, 256)), config, key)
        self.placeholder, self._end, self.image_token = (
            config.count(f"{name}_token_id", config.count(f"{name}_token_index", usual), low=0)
            for name, usual in (("boi", 255_999), ("eoi", 256_000), ("image", 262_144))
        )
        size = self.processor.section("size")
        if (size.count("height"), size.count("width")) != (self.tile_size, self.tile_size):
            raise self.processor.refusal("size", f"must be the tower's {self.tile_size}")
        if self.processor.flag("do_pan_and_scan", False):
            raise self.processor.refusal("do_pan_and_scan", "must be false")

    def tower(self, model: Scope, patches: Value, positions: Value) -> Value:
        return pool(super().tower(model, patches, positions))

    def projector(self, model: Scope, merged: Value) -> Value:
        scope, shape = model / "multi_modal_projector", (self.width, self.text_width)
        name = f"{scope.path}.mm_input_projection"
        self.derived[f"{name}.weight"] = lambda read: read(f"{name}_weight", shape).T.contiguous()
        normed = scope.rms_norm("mm_soft_emb_norm", merged, self.eps, offset=1)
        return scope.linear("mm_input_projection", normed, self.text_width)

    def expansion(self, size: Size, spell: Spell) -> str:
        tokens = spell(self.image_token) * self.max_tokens
        return f"\n\n{spell(self.placeholder)}{tokens}{spell(self._end)}\n\n"
