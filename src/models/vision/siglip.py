"""SigLIP's tower, on square tiles of one size."""

from collections.abc import Iterable, Mapping

from ...domain.json_fields import Fields
from ...ports.images import Pixels, Size
from ..config import Config
from ..graph.builder import Scope, Value, activate
from ..layers.encoder import ungated_activation, varlen_attention
from .vision import Floats, Grid, Indices, Vision


class Siglip(Vision):
    """A subclass calls `merge_by`."""

    def __init__(
        self, config: Config, processor: Fields, name: str, defaults: Mapping[str, object]
    ) -> None:
        super().__init__(config, processor)
        self._name = name
        self.config = own = Config(config.section("vision_config"), defaults)
        self.width, self.patch_size = own.hidden_size, own.count("patch_size")
        self.tile_size = own.count("image_size", low=self.patch_size)
        self.side = self.tile_size // self.patch_size
        self.eps = own.number("layer_norm_eps", 1e-6)
        table = f"model.{name}.embeddings.position_embedding.weight"
        self.position_table = (table, (self.side**2, self.width))

    def merge_by(self, merge: int, config: Config, key: str) -> None:
        if not merge or self.side % merge:
            raise config.refusal(key, f"must fit tiles of {self.side} x {self.side} patches")
        self.merge = merge
        self.grid = Grid(self.side // merge, self.side // merge)
        self.max_tokens = self.grid.tokens

    def tower(self, model: Scope, patches: Value, positions: Value) -> Value:
        config, tower, width = self.config, model / self._name, self.width
        activation = ungated_activation(config, "gelu_pytorch_tanh")
        x = self.convolution(tower / "embeddings", "patch_embedding", patches) + positions
        for layer in (tower / "encoder").layers(config.depth):
            attention, mlp = layer / "self_attn", layer / "mlp"
            h = layer.layer_norm("layer_norm1", x, self.eps)
            q, k, v = (attention.linear(f"{name}_proj", h, width, bias=True) for name in "qkv")
            h = varlen_attention(q, k, v, width // config.heads)
            x += attention.linear("out_proj", h, width, bias=True)
            h = layer.layer_norm("layer_norm2", x, self.eps)
            h = activate(mlp.linear("fc1", h, config.intermediate_size, bias=True), activation)
            x += mlp.linear("fc2", h, width, bias=True)
        return tower.layer_norm("post_layernorm", x, self.eps)

    def grids(self, size: Size) -> list[Grid]:
        return [self.grid]

    def tiles(self, image: Pixels) -> Iterable[Pixels]:
        return [image.resize((self.tile_size, self.tile_size), self.resample)]

    def position_embeddings(self, table: Floats, rows: Indices, columns: Indices) -> Floats:
        return table.take(rows * self.side + columns, 0)
