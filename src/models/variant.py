"""The settings of Llama's near relations, and the check that a config has no others."""

import re
from collections.abc import Mapping

import attrs

from ..domain.json_fields import Fields
from .config import Config
from .layers.attention import layer_types, opt_in_windows, window_of

# What other families call the settings that change their arithmetic.
_ARITHMETIC = re.compile(
    "multiplier|scal(e|ing|ar)|softcap|clip|rope|rotary|alibi|norm|expert|activation|bias|mup|"
    "parallel_(attn|residual)|attention_chunk"
)
# Their configs and tensors are Llama's, and transformers' code for them is not.
_LOOK_ALIKE = {
    "ernie4_5": "rotates neighbouring elements",
    "gemma": "scales its embeddings, and adds 1 to its norms",
    "helium": "rotates neighbouring elements",
}
_LLAMAS_OWN = {
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "rms_norm_eps",
    "attention_bias",
    "mlp_bias",
}


@attrs.frozen(kw_only=True)
class LlamaVariant:
    """How a relation of Llama differs from it."""

    defaults: Mapping[str, object] = attrs.Factory(dict)
    """What transformers assumes for a key that the config leaves out."""
    qkv_bias: bool = False
    qk_norm: bool = False
    windows_are_opt_in: bool = False
    """`sliding_window` counts only with `use_sliding_window`, and from `max_window_layers` on."""
    has_windows: bool = True
    ignores: tuple[str, ...] = ()
    """Keys that mean nothing to it, or that the fields above already say."""

    def windows(self, config: Config) -> list[int | None]:
        if not self.has_windows:
            return [None] * config.depth
        if self.windows_are_opt_in:
            return opt_in_windows(config)
        return [window_of(config, kind) for kind in layer_types(config, lambda _: True)]

    def flag(self, config: Config, key: str) -> bool:
        return key not in self.ignores and config.flag(key, False)

    def refuse_unknown(self, config: Fields) -> None:
        if difference := _LOOK_ALIKE.get(config.text("model_type", "")):
            raise config.refusal(
                "model_type", f"is no Llama variant, as it {difference}: write its own forward"
            )
        said = {"qkv_bias": self.qkv_bias, "qk_norm": self.qk_norm, "use_qk_norm": self.qk_norm}
        for key, value in config.items():
            known = key in _LLAMAS_OWN or key in self.ignores or said.get(key) == value
            neutral = not value or (key == "partial_rotary_factor" and value == 1)
            if _ARITHMETIC.search(key) and not (known or neutral):
                raise config.refusal(
                    key,
                    "is not a setting of a Llama variant: write the family's own forward, or name "
                    "the key in LlamaVariant.ignores if it changes nothing",
                )
