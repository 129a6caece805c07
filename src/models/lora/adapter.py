"""An adapter's weights on the host, checked against the model that it is to run on."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import attrs

from ...domain.dtypes import MODEL_DTYPES
from ...domain.errors import HexinferError
from ...domain.model.peft import MERGE, PeftConfig
from ...domain.model.spec import ModelSpec
from ...domain.planning.plan import Plan
from ...ports import Checkpoint
from ...ports.tensors import dtype_name, torch_dtype
from ..loading.tensors import renamed

if TYPE_CHECKING:
    from torch import Tensor

_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_OTHER_PARTS = {
    "lora_magnitude": "DoRA",
    "lora_embedding": "LoRA on embeddings",
    ".bias": "biases",
    "embed": "trained embeddings",
    "lm_head": "a trained output head",
}


class Factors(NamedTuple):
    """A stored layer gains `b.T @ a`. The scale is in `b`."""

    a: Tensor
    """[rank, inputs]."""
    b: Tensor
    """[rank, outputs]."""


@attrs.frozen
class Lora:
    """Two are equal if their weights are."""

    digest: str
    layers: Mapping[str, Factors] = attrs.field(eq=False, repr=False)
    """By the names of the model's layers."""
    plan: Plan = attrs.field(eq=False, repr=False)
    """What it was checked against."""


def stored_shapes(model: ModelSpec) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each layer that can be adapted, as a checkpoint has it."""
    return {
        layer.name: (layer.stacked[1] if layer.stacked else layer.outputs, layer.inputs)
        for matmul in model.adaptable
        for layer in matmul.layers
    }


def read_lora(
    config: PeftConfig, checkpoint: Checkpoint, plan: Plan, renames: Sequence[tuple[str, str]]
) -> Lora:
    import torch

    shapes, dtype = stored_shapes(plan.whole_model), torch_dtype(plan.dtype)
    layers, digest = {}, hashlib.sha256()
    for module, names in sorted(_pairs(checkpoint.names).items()):
        a, b = (checkpoint.read(name, (), plan.dtype) for name in names)
        if (layer := _layer_of(module, shapes, renames)) is None:
            # Training on text leaves a vision tower's B as it began, at zero.
            if b.any():
                raise _not_adaptable(module, plan.whole_model, config)
            continue
        _check(module, a, b, shapes[layer], config, plan.options.max_lora_rank)
        scaled = (b.T.float() * config.scale(module)).to(dtype).contiguous()
        layers[layer] = Factors(a.to(dtype, copy=True).contiguous(), scaled)
        digest.update(f"{layer} {len(a)}".encode())
        for factor in layers[layer]:
            if not factor.isfinite().all():
                raise HexinferError(f"Its weights for {module} are not finite in {plan.dtype}.")
            digest.update(factor.view(torch.uint8).numpy().data)
    if not layers:
        raise HexinferError(f"It has no weights for this model's layers. {_use_base(config)}")
    # A shallower model of the same widths shows only in what its adapter lacks.
    last = next(filter(config.targets_in_every_layer, reversed(shapes)), None)
    if last and last not in layers:
        raise HexinferError(f"It targets {last}, and has no weights for it. {_use_base(config)}")
    return Lora(digest.hexdigest(), layers, plan)


def _pairs(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """The names of each module's A and B."""
    found: dict[str, dict[str, str]] = {}
    for name in sorted(names):
        if not (match := _FACTOR.fullmatch(name.removeprefix(_PEFT_PREFIX))):
            what = next((what for sign, what in _OTHER_PARTS.items() if sign in name), "it")
            raise HexinferError(f"It has {name}, and hexinfer does not apply {what}. {MERGE}")
        found.setdefault(match[1], {})[match[2]] = name
    for module, halves in found.items():
        if len(halves) < 2:
            raise HexinferError(f"It has only lora_{min(halves)} of {module}. Save it again.")
    return {module: (halves["A"], halves["B"]) for module, halves in found.items()}


def _layer_of(
    module: str, layers: Collection[str], renames: Sequence[tuple[str, str]]
) -> str | None:
    """It may have been trained in a multimodal model, or in one with no head, of the same text."""
    spellings = (renamed(module, renames), module.replace("language_model.", ""), f"model.{module}")
    return next((name for name in spellings if name in layers), None)


def _check(
    module: str, a: Tensor, b: Tensor, shape: tuple[int, int], config: PeftConfig, most: int
) -> None:
    rank = config.rank(module)
    if not {dtype_name(a), dtype_name(b)} <= set(MODEL_DTYPES) or (a.dim(), b.dim()) != (2, 2):
        raise HexinferError(f"Its weights for {module} are not matrices of floats. Save it again.")
    if (len(b), a.shape[1]) != shape:
        raise HexinferError(
            f"It is for a {module} of shape {[len(b), a.shape[1]]}, and this model's is "
            f"{list(shape)}. {_use_base(config)}"
        )
    if (len(a), b.shape[1]) != (rank, rank):
        raise HexinferError(
            f"Its config gives {module} a rank of {rank}, and its A and B have {len(a)} and "
            f"{b.shape[1]}. Use the adapter_config.json that belongs to these weights."
        )
    if rank > most:
        raise HexinferError(
            f"Its rank in {module} is {rank}, and max_lora_rank is {most}. "
            f"Run with --max-lora-rank {rank} or more."
        )


def _not_adaptable(module: str, model: ModelSpec, config: PeftConfig) -> HexinferError:
    encoders = ("vision", "visual", "connector", "multi_modal_projector", "audio")
    absorbed = ("lm_head", "expert", ".gate", "router", "kv_b_proj", *encoders)
    if any(part in f"{module}.".replace(".gate_", "") for part in absorbed):
        return HexinferError(
            f"It adapts {module}, and hexinfer applies LoRA to no output head, experts, router, "
            f"kv_b_proj or encoder of images. {MERGE}"
        )
    return HexinferError(
        f"It adapts {module}, which this {model.architecture} does not have. {_use_base(config)}"
    )


def _use_base(config: PeftConfig) -> str:
    return f"Use it with its own base model{', ' * bool(config.base)}{config.base}."
