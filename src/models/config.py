"""A model's `config.json`, read as transformers reads it."""

from collections.abc import Mapping

from ..domain.checks import whole_number
from ..domain.errors import HexinferError
from ..domain.json_fields import Fields

_MOST_LAYERS = 4096


class Config(Fields):
    """A key that is left out takes the family's default. A null does not: it means "none"."""

    def __init__(self, config: Fields, defaults: Mapping[str, object] | None = None) -> None:
        super().__init__({**(defaults or {}), **config}, config.source)

    def updated(self, values: Mapping[str, object]) -> "Config":
        return Config(Fields({**self, **values}, self.source))

    @property
    def vocab_size(self) -> int:
        return self.count("vocab_size")

    @property
    def hidden_size(self) -> int:
        return self.count("hidden_size")

    @property
    def intermediate_size(self) -> int:
        return self.count("intermediate_size")

    @property
    def depth(self) -> int:
        layers = self.count("num_hidden_layers")
        return whole_number(f"{self.source}: num_hidden_layers", layers, 1, _MOST_LAYERS)

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        kv_heads = self.count("num_key_value_heads", self.heads)
        if self.heads % kv_heads:
            raise self.refusal("num_key_value_heads", f"must divide the {self.heads} heads")
        return kv_heads

    @property
    def head_size(self) -> int:
        size = self.count("head_dim", self.hidden_size // self.heads)
        if size % 2:
            raise HexinferError(f"{self.source}: head_dim must be even, not {size}.")
        return size

    @property
    def eps(self) -> float:
        return self.number("rms_norm_eps", 1e-6, zero=True)

    def optional_count(self, key: str) -> int | None:
        return self.count(key) if self.has(key) else None

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.has(key) else None
