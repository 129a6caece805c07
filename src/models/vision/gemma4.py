"""Gemma 4: one tile of the image's own shape and a fixed area, through a tower with 2-D rope."""

from __future__ import annotations

import math
from types import MappingProxyType
from typing import TYPE_CHECKING

from ...domain.json_fields import Fields
from ...domain.model.vision import Bidirectional
from ...ports.images import Size
from ..config import Config
from ..graph.builder import Scope, Value, gelu_tanh, load_heads_in_order
from ..graph.nodes.clamp import Clamp
from ..layers.encoder import pool, rotate, varlen_attention
from .patches import axial_angles
from .vision import BICUBIC, NO_ROPE, ROPE, Floats, Grid, Indices, Read, Spell, Vision

if TYPE_CHECKING:
    from torch import Tensor

_TOWER = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10_240,
}


class Gemma4Vision(Vision):
    processor_defaults = MappingProxyType(
        {"resample": BICUBIC, "do_normalize": False, "max_soft_tokens": 280}
    )
    renames = tuple(
        (f"{outer}{part}.", f"model.{part}.")
        for outer in ("", "model.")
        for part in ("vision_tower", "embed_vision")
    )

    def __init__(self, config: Config, processor: Fields) -> None:
        super().__init__(config, processor)
        self.config = own = Config(config.section("vision_config"), _TOWER)
        self.width, self.head_size = own.hidden_size, own.head_size
        self.patch_size, self.merge = own.count("patch_size"), own.count("pooling_kernel_size")
        self.max_tokens = self.processor.count("max_soft_tokens")
        self.levels = 2 * (self.levels - 0.5)
        self._start, self._end, self.image_token = (
            config.count(f"{name}_token_id", usual)
            for name, usual in (("boi", 255_999), ("eoi", 258_882), ("image", 258_880))
        )
        self.placeholder, text = self.image_token, config.section("text_config")
        self.filler_token = text.count("pad_token_id", 0, low=0)
        if text.raw("use_bidirectional_attention") == "vision":
            self.bidirectional = Bidirectional.WINDOWED
        self._theta = own.section("rope_parameters").number("rope_theta", 100)
        places = own.count("position_embedding_size", low=self.max_tokens * self.merge)
        table = "model.vision_tower.patch_embedder.position_embedding_table"
        self.position_table = (table, (2, places, self.width))
        own.choice("hidden_activation", ("gelu_pytorch_tanh", "gelu_new"), "gelu_pytorch_tanh")
        if self.head_size % 4:
            raise own.refusal("head_dim", "must be a multiple of 4")

    def tower(self, model: Scope, patches: Value, positions: Value) -> Value:
        config, tower, eps = self.config, model / "vision_tower", self.config.eps
        embedder = tower / "patch_embedder"
        weight, shape = f"{embedder.path}.input_proj.weight", (self.width, patches.width)
        self.derived[weight] = lambda read: read(weight, shape)
        x = embedder.linear("input_proj", patches, self.width) + positions
        for layer in (tower / "encoder").layers(config.depth):
            h = self._attend(layer / "self_attn", layer.rms_norm("input_layernorm", x, eps))
            x += layer.rms_norm("post_attention_layernorm", h, eps)
            mlp, h = layer / "mlp", layer.rms_norm("pre_feedforward_layernorm", x, eps)
            gate, up = (
                self._linear(mlp / name, h, config.intermediate_size)
                for name in ("gate_proj", "up_proj")
            )
            h = self._linear(mlp / "down_proj", gelu_tanh(gate) * up, self.width)
            x += layer.rms_norm("post_feedforward_layernorm", h, eps)
        return pool(x)

    def projector(self, model: Scope, merged: Value) -> Value:
        x, scope = merged * math.sqrt(self.width), model / "embed_vision"
        if self.config.flag("standardize", False):
            x = self._standardized(model / "vision_tower", x)
        x = self._unweighted_norm(scope, "embedding_pre_projection_norm", x, self.width)
        return scope.linear("embedding_projection", x, self.text_width)

    def grids(self, size: Size) -> list[Grid]:
        (width, height), side, most = size, self.patch_size * self.merge, self.max_tokens
        factor = math.sqrt(most * side**2 / (width * height))
        rows, columns = (math.floor(factor * length / side) for length in (height, width))
        if not rows:
            return [Grid(1, min(width // height, most))]
        return [Grid(rows, columns) if columns else Grid(min(height // width, most), 1)]

    def position_embeddings(self, table: Floats, rows: Indices, columns: Indices) -> Floats:
        summed: Floats = table[0, columns] + table[1, rows]
        return summed

    def angles(self, rows: Indices, columns: Indices) -> Floats:
        return axial_angles(self._theta, self.head_size, columns, rows)

    def expansion(self, size: Size, spell: Spell) -> str:
        tokens = spell(self.image_token) * self.grids(size)[0].tokens
        return f"{spell(self._start)}{tokens}{spell(self._end)}"

    def _attend(self, scope: Scope, x: Value) -> Value:
        config, size, quarter = self.config, self.head_size, self.head_size // 4
        # Each half of a head turns within itself. In this order the halves turn with each other.
        order = tuple(part * quarter + at for part in (0, 2, 1, 3) for at in range(quarter))

        def rotated(name: str, heads: int) -> Value:
            h = self._linear(scope / f"{name}_proj", x, heads * size)
            h = scope.rms_norm(f"{name}_norm", h, config.eps, head_size=size)
            load_heads_in_order(h, order)
            return rotate(h, size, ROPE)

        q, k = rotated("q", config.heads), rotated("k", config.kv_heads)
        v = self._linear(scope / "v_proj", x, k.width)
        v = rotate(self._unweighted_norm(scope, "v_norm", v, size), size, NO_ROPE)
        return self._linear(scope / "o_proj", varlen_attention(q, k, v, size, scale=1.0), x.width)

    def _linear(self, scope: Scope, x: Value, outputs: int) -> Value:
        def clamp(end: str, h: Value) -> Value:
            if not self.config.flag("use_clipped_linears", False):
                return h
            return h.trace.add(Clamp(name=f"{scope.path}.{end}", inputs=[h.node], width=h.width))

        return clamp("output", scope.linear("linear", clamp("input", x), outputs))

    def _unweighted_norm(self, scope: Scope, name: str, x: Value, size: int) -> Value:
        def ones(read: Read) -> Tensor:
            import torch

            return torch.ones(size)

        self.derived[f"{scope.path}.{name}.weight"] = ones
        return scope.rms_norm(name, x, self.config.eps, head_size=size)

    def _standardized(self, tower: Scope, x: Value) -> Value:
        """`(x - std_bias) * std_scale`, as a diagonal layer."""

        def stored(read: Read, name: str) -> Tensor:
            return read(f"{tower.path}.std_{name}", (self.width,)).float()

        layer = f"{tower.path}.standardize"
        self.derived[f"{layer}.weight"] = lambda read: stored(read, "scale").diag()
        self.derived[f"{layer}.bias"] = lambda read: -stored(read, "bias") * stored(read, "scale")
        return tower.linear("standardize", x, self.width, bias=True)
