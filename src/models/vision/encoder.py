"""A vision encoder with its weights loaded and its buffers bound."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import DType
from ...domain.planning.plan import Plan
from ...domain.planning.vision import vision_quantization
from ...ports import Checkpoint, Runtime, StepShape
from ...ports.images import Pixels
from ..graph.encoder import Encoder
from ..graph.nodes.encoder import POOLED_COUNTS, POOLED_FIRSTS, POSITIONS, STARTS, Input, Pool
from ..loading.tensors import TensorReader
from ..loading.weights import WeightLoader
from .patches import tile_inputs
from .vision import MERGED, NO_ROPE, PATCHES, ROPE, Floats, Vision

if TYPE_CHECKING:
    from torch import Tensor


class VisionEncoder:
    def __init__(
        self, vision: Vision, checkpoint: Checkpoint, runtime: Runtime, plan: Plan
    ) -> None:
        self.vision, spec, (tower, projector) = vision, vision.spec, vision.graphs
        tensors = _DerivingReader(checkpoint, plan.dtype, vision)
        schemes = vision_quantization(spec, plan.quantization)
        weights = WeightLoader(tensors, runtime, attrs.evolve(plan, quantization=schemes))
        loaded = Encoder(tower, weights), Encoder(projector, weights)
        self.weight_bytes = weights.nbytes
        self._position_table: Floats = tensors.read(*vision.position_table).float().numpy().copy()
        self._block, self._given = vision.merge**2, _given(vision, runtime, plan)
        self._tower = loaded[0].bind(runtime, plan, spec.max_patches, self._given)
        merged = self._tower.result
        self._pools = isinstance(tower.result, Pool)
        if not self._pools:
            merged = merged.view(vision.max_tokens, -1)
        self._projector = loaded[1].bind(
            runtime, plan, vision.max_tokens, {MERGED: merged[: vision.max_tokens]}
        )
        list(self._run(1))  # kernels that are compiled at first use must not hold up a step

    def inputs(self, image: Pixels) -> Iterator[Mapping[str, Floats]]:
        """For each tile. Any thread may make them."""
        tiles = self.vision.tiles(image)
        return (tile_inputs(self.vision, tile, self._position_table) for tile in tiles)

    def encode(self, inputs: Mapping[str, Floats], out: Floats) -> Iterator[None]:
        """Fills `out` with a tile's embeddings. It pauses after each op, for other work to run."""
        import torch

        for name, values in inputs.items():
            self._given[name][: len(values)].copy_(torch.from_numpy(values))
        yield from self._run(len(inputs[PATCHES]) // self._block)
        torch.from_numpy(out).copy_(self._projector.result[: len(out)])

    def _run(self, tokens: int) -> Iterator[None]:
        patches = tokens * self._block
        self._given[STARTS][1:].fill_(patches)
        body, pool = self._tower.body, int(self._pools)
        for commands, shape in (
            (body[: len(body) - pool], StepShape(patches, 1)),
            (body[len(body) - pool :], StepShape(patches, tokens)),
            (self._projector.body, StepShape(tokens)),
        ):
            for command in commands:
                command.run(shape)
                yield


def _given(vision: Vision, runtime: Runtime, plan: Plan) -> dict[str, Tensor]:
    import torch

    zeros, patches, block = runtime.device.zeros, vision.spec.max_patches, vision.merge**2
    given = {
        node.name: zeros((patches, node.width), plan.activation_dtype)
        for node in vision.graphs[0].nodes
        if isinstance(node, Input)
    }
    for name, values in (
        (STARTS, torch.zeros(2)),
        (POSITIONS, torch.arange(patches)),
        (POOLED_FIRSTS, torch.arange(0, patches, block)),
        (POOLED_COUNTS, torch.full((vision.max_tokens,), block)),
    ):
        given[name] = zeros(values.shape, DType.INT32).copy_(values)
    for name in (ROPE, NO_ROPE) if vision.head_size else ():
        given[name] = zeros((patches, vision.head_size), DType.FLOAT32)
        given[name][:, : vision.head_size // 2] = 1
    return given


class _DerivingReader(TensorReader):
    def __init__(self, checkpoint: Checkpoint, dtype: DType, vision: Vision) -> None:
        super().__init__(checkpoint, dtype, vision.renames)
        self._derived = vision.derived

    def read(self, name: str, shape: tuple[int, ...], dtype: DType | None = None) -> Tensor:
        if name in self._derived:
            return self._derived[name](super().read)
        return super().read(name, shape, dtype)
