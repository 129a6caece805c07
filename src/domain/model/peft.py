"""PEFT's `adapter_config.json`: each layer's rank and scale, or why the adapter cannot run."""

import math
import re
from collections.abc import Callable
from typing import TypeVar

from ..errors import HexinferError
from ..json_fields import Fields

T = TypeVar("T")

_NOT_APPLIED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole trained modules",
    "lora_bias": "biases",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "LoRA on experts or other bare parameters",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeated layers",
}
# PEFT names a new variant `use_NAME` or `NAME_config`. These change only the training or the scale.
_HARMLESS = (
    "use_rslora",
    "loftq_config",
    "eva_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "velora_config",
    "megatron_config",
    "runtime_config",
)
# The others, such as PiSSA, take the adapter's first value out of the base's weights.
_BASE_KEEPING_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_DEFAULT = 8
MERGE = "Merge it into its base with peft's merge_and_unload, and run that model."


class PeftConfig:
    def __init__(self, fields: Fields) -> None:
        _refuse_variants(fields)
        self._fields = fields
        self._rank = _by_module(fields, "r", "rank_pattern", Fields.count)
        self._alpha = _by_module(fields, "lora_alpha", "alpha_pattern", _alpha)
        self._stabilized = fields.flag("use_rslora", False)
        self.base = fields.text("base_model_name_or_path", "")

    def rank(self, module: str) -> int:
        return self._rank(module)

    def scale(self, module: str) -> float:
        rank = self._rank(module)
        return self._alpha(module) / (math.sqrt(rank) if self._stabilized else rank)

    def targets_in_every_layer(self, module: str) -> bool:
        """Whether the config says, by a plain name, that the adapter has weights for it."""
        fields = self._fields
        targets = fields.raw("target_modules")
        narrowed = fields.has("layers_to_transform") or fields.raw("exclude_modules")
        return isinstance(targets, list) and not narrowed and module.rpartition(".")[2] in targets


def _refuse_variants(fields: Fields) -> None:
    if fields.text("peft_type", "LORA").upper() != "LORA":
        raise HexinferError(f"Its peft_type is {fields.text('peft_type')}, not LORA. {MERGE}")
    for key, value in fields.items():
        variant = key.startswith("use_") or key.endswith("_config")
        if value and (key in _NOT_APPLIED or (variant and key not in _HARMLESS)):
            what = _NOT_APPLIED.get(key, "this variant of LoRA")
            raise HexinferError(f"It sets {key}, and hexinfer does not apply {what}. {MERGE}")
    start = fields.raw("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _BASE_KEEPING_STARTS:
        raise HexinferError(
            f"Its init_lora_weights is {start}, which changes the base's own weights. Save it as "
            "plain LoRA, with peft's path_initial_model_for_weight_conversion."
        )


def _alpha(fields: Fields, key: str, default: int | None) -> float:
    return fields.number(key, default, zero=True)


def _by_module(
    fields: Fields, key: str, patterns_key: str, read: Callable[[Fields, str, int | None], T]
) -> Callable[[str], T]:
    """As in PEFT, the first pattern that matches the end of a module's name counts."""
    usual, section = read(fields, key, _DEFAULT), fields.section(patterns_key)
    try:
        patterns = [(re.compile(rf"(.*\.)?({p})$"), read(section, p, None)) for p in section]
    except re.error as error:
        raise fields.refusal(patterns_key, f"must have regular expressions ({error})") from None
    return lambda module: next((own for each, own in patterns if each.match(module)), usual)
