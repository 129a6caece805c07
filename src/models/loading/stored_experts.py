"""Finding a layer's router and experts in a checkpoint, in either way that they are stored."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

from ...domain.model.experts import ExpertsSpec
from ...ports.ops.experts import Router

if TYPE_CHECKING:
    from torch import Tensor

    _Read = Callable[[str, tuple[int, ...]], Tensor]


def stored_router(mlp: str, spec: ExpertsSpec, read: _Read) -> Router:
    weight = read(f"{mlp}.gate.weight", (spec.count, spec.width)).float()
    if not spec.sigmoid:
        return Router(weight)
    return Router(weight, read(f"{mlp}.gate.e_score_correction_bias", (spec.count,)).float())


def stored_experts(
    mlp: str, spec: ExpertsSpec, names: Collection[str], read: _Read
) -> Iterator[tuple[Tensor, ...]]:
    """Each one's gate, up and down. transformers can also save them stacked, as it holds them."""
    experts, wide, narrow = f"{mlp}.experts", (spec.inner, spec.width), (spec.width, spec.inner)
    if f"{experts}.gate_up_proj" in names:
        pairs = read(f"{experts}.gate_up_proj", (spec.count, 2 * spec.inner, spec.width))
        downs = read(f"{experts}.down_proj", (spec.count, *narrow))
        yield from zip(*pairs.chunk(2, 1), downs, strict=True)
        return
    shapes = {"gate": wide, "up": wide, "down": narrow}
    for index in range(spec.count):
        yield tuple(
            read(f"{experts}.{index}.{part}_proj.weight", shape) for part, shape in shapes.items()
        )
