"""A file's settings, and the keys of `config.json` that most families make of them."""

import copy
from collections.abc import Iterable

from ....domain.checks import whole_number
from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from .contents import Contents
from .header import damaged

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
FREQUENCIES = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"

_TRAINED = "original_max_position_embeddings"
_YARN_KEYS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}


class Settings(Fields):
    """The architecture's keys, without its name: `block_count` for `llama.block_count`."""

    def __init__(self, contents: Contents, architecture: str) -> None:
        keys = contents.section(architecture)
        super().__init__(keys, keys.source)
        self._contents, self.tensors = contents, contents.tensors
        if len(self.tensors[EMBEDDING].shape if EMBEDDING in self.tensors else ()) != 2:
            raise damaged(contents.name, f"it has no matrix {EMBEDDING}")
        self._widest = max(max(tensor.shape) for tensor in self.tensors.values())
        blocks = self.count("block_count")
        stored = {name.split(".")[1] for name in self.tensors if name.startswith("blk.")}
        # The last blocks may predict tokens further ahead, and a file may leave those out.
        self.depth = blocks - self.count("nextn_predict_layers", 0, low=0)
        if not 0 < self.depth <= len(stored) <= blocks:
            raise damaged(contents.name, f"it has tensors for {len(stored)} of {blocks} blocks")

    def of_layer(self, layer: int | None, keys: Iterable[str]) -> "Settings":
        """With that layer's value for each of the keys that lists them, or the first not 0."""
        values = dict(self)
        for key in keys:
            if isinstance(listed := self.raw(key), list):
                if len(listed) < self.depth:
                    raise self.refusal(key, f"must list {self.depth} layers")
                values[key] = next(filter(None, listed), 0) if layer is None else listed[layer]
        own = copy.copy(self)
        own._values = values
        return own

    def size(self, key: str, default: int | None = None) -> int:
        """A width or a number of heads, which some tensor must be wide enough for."""
        return whole_number(f"{self.source}: {key}", self.count(key, default), 1, self._widest)

    @property
    def heads(self) -> int:
        return self.size("attention.head_count")

    @property
    def kv_heads(self) -> int:
        return self.size("attention.head_count_kv", self.heads)

    @property
    def head_size(self) -> int:
        return self.size("attention.key_length", self.size("embedding_length") // self.heads)

    @property
    def eps(self) -> float:
        """Nemotron-H's RMS norms have theirs under a layer norm's key."""
        usual, other = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
        return self.number(other if self.has(other) and not self.has(usual) else usual, zero=True)

    @property
    def window(self) -> int | None:
        return self.count("attention.sliding_window", 0, low=0) or None

    def renamed(self, **keys: str) -> dict[str, object]:
        """The values of those that the file has, each under its keyword."""
        return {ours: self[key] for ours, key in keys.items() if self.has(key)}

    def usual(self) -> dict[str, object]:
        widths = "feed_forward_length"
        if not self.has(widths) and self.has(f"expert_{widths}"):
            widths = f"expert_{widths}"
        return {
            "vocab_size": self.tensors[EMBEDDING].shape[0],
            "hidden_size": self.size("embedding_length"),
            "intermediate_size": self.count(widths, low=0),
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "max_position_embeddings": self.count("context_length"),
            "rms_norm_eps": self.eps,
            "rope_parameters": self.rope(),
            "sliding_window": self.window,
            "attention_bias": "blk.0.attn_output.bias" in self.tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in self.tensors,
            "tie_word_embeddings": HEAD not in self.tensors,
            "is_causal": self.flag("attention.causal", True),
        }

    def layer_types(self, period: int) -> list[str]:
        """Unless the file has a pattern of its own, every `period`th layer has no window."""
        key = "attention.sliding_window_pattern"
        slides = self.raw(key)
        if not isinstance(slides, list):
            slides = [(layer + 1) % self.count(key, period) for layer in range(self.depth)]
        kinds = (
            "sliding_attention" if self.window and each else "full_attention" for each in slides
        )
        return list(kinds)[: self.depth]

    def rope(self) -> dict[str, object]:
        """transformers' `rope_parameters`."""
        kinds = ("none", "linear", "yarn", "longrope")
        old_factor = self.number("rope.scale_linear", 0, zero=True)
        factor = self.number("rope.scaling.factor", old_factor, zero=True) or 1
        kind = self.choice("rope.scaling.type", kinds, "none" if factor == 1 else "linear")
        positions = self.count("context_length")
        trained = self.count("rope.scaling.original_context_length", positions)
        rope: dict[str, object] = {"rope_theta": self.number("rope.freq_base", 10_000)}
        if LONG_FACTORS in self.tensors or kind == "longrope":
            short, long = map(self._contents.factors, (SHORT_FACTORS, LONG_FACTORS))
            magnitude = self.renamed(attention_factor="rope.scaling.attn_factor")
            return rope | _longrope(short, long, trained) | magnitude
        if FREQUENCIES in self.tensors:
            if kind != "none":
                raise HexinferError(f"{self.source} has both {FREQUENCIES} and {kind} scaling.")
            # Llama 3's scaling, as a divisor for each frequency: longrope that never switches.
            divisors = self._contents.factors(FREQUENCIES)
            return rope | _longrope(divisors, divisors, positions) | {"attention_factor": 1}
        if kind == "none":
            return rope | {"rope_type": "default"}
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            rope |= {_TRAINED: trained, **self.renamed(**_YARN_KEYS)}
            # Below 1 it is some configs' `attn_factor`, which transformers ignores.
            if (gain := self.number("rope.scaling.yarn_attn_factor", 0, zero=True)) >= 1:
                rope["attention_factor"] = gain
        return rope


def _longrope(short: list[float], long: list[float], trained: int) -> dict[str, object]:
    return {"rope_type": "longrope", "short_factor": short, "long_factor": long, _TRAINED: trained}
