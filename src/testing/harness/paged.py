"""A paged cache and a step's batch, with shuffled blocks and NaN in every unused slot."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...domain import AttentionSpec, DType, KVDType, Layout, LinearSpec, ModelSpec, dense_cache
from ...domain.cache.turboquant import turboquant_cache
from ...ports import AttentionBackend, AttentionBatch, LayerCache, StepShape
from ...ports.tensors import torch_dtype
from .harness import Harness, bits

_PADDING = 2
# Of a model of five: the one that TurboQuant packs.
MIDDLE_LAYER = 2


class Span(NamedTuple):
    """A sequence of `length` tokens, of which the last `queries` are in the step."""

    length: int
    queries: int


class Paged:
    def __init__(
        self,
        harness: Harness,
        spec: AttentionSpec,
        lengths: Sequence[int],
        block_size: int = 16,
        scales: tuple[float, float] = (0.37, 2.5),
        layer: int = MIDDLE_LAYER,
        *,
        interleaved: bool = False,
    ) -> None:
        """Room for sequences of up to these lengths. `scales` apply to fp8 alone.

        With `interleaved`, other memory lies between a plane's blocks.
        """
        self.harness, self.spec, self.block_size = harness, spec, block_size
        self._backend_name = harness.variant.backend.name
        self._needs = [-(-length // block_size) for length in lengths]
        self.blocks = sum(self._needs) + 2
        self.rows, sequences = sum(lengths) + _PADDING, len(lengths) + _PADDING
        dtype = harness.variant.kv_dtype
        key_scale, value_scale = scales if dtype.uses_fp8 else (1.0, 1.0)
        self.cache = LayerCache(dtype, self._planes(layer, 1 + interleaved), key_scale, value_scale)
        self.batch = AttentionBatch(
            positions=harness.ints([0] * self.rows),
            slots=harness.ints([-1] * self.rows),
            query_starts=harness.ints([0] * sequences),
            query_counts=harness.ints([0] * sequences),
            lengths=harness.ints([0] * sequences),
            block_tables=harness.put(
                torch.zeros(sequences, max(self._needs) + 1, dtype=torch.int32)
            ),
        )
        self.shuffle()

    @property
    def backend(self) -> AttentionBackend:
        return self.harness.runtime.attention[self._backend_name]

    @property
    def qkv_width(self) -> int:
        return (self.spec.heads + 2 * self.spec.kv_heads) * self.spec.head_size

    @property
    def query_width(self) -> int:
        return self.spec.heads * self.spec.head_size

    def shuffle(self) -> None:
        """Empties the cache and deals the blocks again."""
        self.tables: Sequence[Tensor] = self.harness.shuffled(self.blocks)[2:].split(self._needs)
        for plane in self.cache.planes.values():
            bits(plane).fill_(0xFF if plane.element_size() == 1 else -1)

    def slots(self, sequence: int, positions: Tensor) -> Tensor:
        blocks = self.tables[sequence][positions // self.block_size]
        return blocks * self.block_size + positions % self.block_size

    def step(self, spans: Sequence[Span]) -> StepShape:
        """Writes the batch as the engine does. Unused table entries name no block at all."""
        host = {
            name: torch.zeros_like(tensor, device="cpu")
            for name, tensor in self.batch.tensors().items()
        }
        host["slots"] -= 1
        host["block_tables"] += 1 << 20
        row = 0
        for sequence, (length, queries) in enumerate(spans):
            positions = torch.arange(length - queries, length)
            host["positions"][row : row + queries] = positions
            host["slots"][row : row + queries] = self.slots(sequence, positions)
            host["query_starts"][sequence], host["query_counts"][sequence] = row, queries
            host["lengths"][sequence] = length
            used = -(-length // self.block_size)
            host["block_tables"][sequence, :used] = self.tables[sequence][:used]
            row += queries
        for name, tensor in host.items():
            getattr(self.batch, name).copy_(tensor)
        return StepShape(row, len(spans))

    def read(self) -> dict[str, Tensor]:
        """A copy of each plane on the host, as [slots, heads, width]."""
        return {
            name: bits(plane).to("cpu", copy=True).flatten(0, 1).view(plane.dtype)
            for name, plane in self.cache.planes.items()
        }

    def write(self, name: str, slots: Tensor, values: Tensor) -> None:
        plane = bits(self.cache.planes[name])
        slots = slots.to(plane.device)
        plane[slots // self.block_size, slots % self.block_size] = bits(values).to(plane.device)

    def _planes(self, layer: int, apart: int) -> dict[str, Tensor]:
        variant, planes = self.harness.variant, {}
        spec = variant.backend.cache_spec(_model(self.spec, variant.dtype), layer, variant.kv_dtype)
        for plane in spec.planes:
            dtype = torch_dtype(plane.dtype)
            if variant.layout is Layout.NHD:
                shape = (self.blocks * apart, self.block_size, plane.heads, plane.width)
                planes[plane.name] = self.harness.empty(*shape, dtype=dtype)[::apart]
            else:
                shape = (self.blocks * apart, plane.heads, self.block_size, plane.width)
                stored = self.harness.empty(*shape, dtype=dtype)[::apart]
                planes[plane.name] = stored.transpose(1, 2)
        return planes


def has_dense_planes(harness: Harness, dtype: KVDType) -> bool:
    """Whether the ports define the backend's format, so that a test can read and write it."""
    layer = (_model(AttentionSpec(4, 2, 16)), MIDDLE_LAYER, dtype)
    return harness.variant.backend.cache_spec(*layer) == dense_cache(*layer)


def has_packed_planes(harness: Harness, dtype: KVDType) -> bool:
    layer = (_model(AttentionSpec(4, 2, 16)), MIDDLE_LAYER, dtype)
    return harness.variant.backend.cache_spec(*layer) == turboquant_cache(*layer)


def _model(attention: AttentionSpec, dtype: DType = DType.FLOAT32) -> ModelSpec:
    width = attention.heads * attention.head_size
    return ModelSpec(
        architecture="Contract",
        dtype=dtype,
        vocab_size=1,
        hidden_size=width,
        max_positions=4096,
        attention=(attention,) * (2 * MIDDLE_LAYER + 1),
        linears=(),
        head=LinearSpec("lm_head", 1, width),
        tied_embeddings=False,
        norm_parameters=0,
        activation_width=width,
    )
