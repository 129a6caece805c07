"""What `enable_lora` adds to a plan."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from ..dtypes import DType
from ..model.lora import slot_bytes
from ..model.spec import LinearSpec, ModelSpec
from .footprint import StepLimits
from .options import EngineOptions
from .sharding import Sharding


class LoraBytes(NamedTuple):
    weights: int = 0
    activations: int = 0


def with_lora_op(model: ModelSpec, options: EngineOptions) -> ModelSpec:
    return attrs.evolve(model, ops=model.ops | {"lora"}) if options.enable_lora else model


def held_outputs(layer: LinearSpec, sharding: Sharding) -> range:
    """The rows of B that a rank holds. Where a layer's inputs are spread, each adds all of it."""
    spread = layer.split and layer.split.inputs
    return range(layer.outputs) if spread else sharding.cut(layer).outputs


def lora_bytes(
    model: ModelSpec,
    sharding: Sharding,
    options: EngineOptions,
    limits: StepLimits,
    dtypes: tuple[DType, DType],
) -> LoraBytes:
    """`dtypes` are those of the weights and of the activations."""
    if not options.enable_lora:
        return LoraBytes()
    rank, matmuls = options.max_lora_rank, model.adaptable

    def held(layers: Sequence[LinearSpec]) -> list[int]:
        return [len(held_outputs(layer, sharding)) for layer in layers]

    slot = sum(slot_bytes(each.layers, held(each.layers), rank, dtypes[0]) for each in matmuls)
    # Gate and up are kept apart until their terms are added, in a buffer for each width.
    width = sum({sum(held(each.layers)) for each in matmuls if each.gated})
    if sharding.size > 1:  # spread inputs are gathered
        width += 2 * max((each.layers[0].inputs for each in matmuls), default=0)
    shrunk = rank * max((len(each.layers) for each in matmuls), default=0) * DType.FLOAT32.size
    return LoraBytes(options.max_loras * slot, limits.tokens * (width * dtypes[1].size + shrunk))
