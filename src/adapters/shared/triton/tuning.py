"""How work is cut into tiles. These suit any device; an adapter's subclass knows its own better."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import attrs

from ....domain.errors import HexinferError
from .groups.tuning import GroupsJob, GroupTiles, GroupTuning
from .mla.tuning import LatentTuning
from .recurrent.tuning import RecurrentTuning

_HALVES = "--dtype float16 --kv-cache-dtype float16"
SMALLEST_TILE = 16
"""The least that `tl.dot` takes along any side."""
_Tiles = TypeVar("_Tiles")


@attrs.frozen
class AttentionJob:
    width: int
    """The head size, rounded up to a power of two."""
    stored_bytes: int
    operand_bytes: int
    """Of an element in the cache, and in the products."""


@attrs.frozen
class AttentionTiles:
    rows: int
    """Each is one query head of one token."""
    keys: int
    warps: int
    stages: int
    residents: int = 2
    """The programs that a decode step aims to give each processor."""

    def shared_memory(self, job: AttentionJob) -> int:
        """An upper bound: the queries, the loads in flight, a converted tile and the weights."""
        converted = self.keys * job.width if job.stored_bytes != job.operand_bytes else 0
        operands = self.rows * (job.width + self.keys) + converted
        # The block table's loads take half of the stages.
        in_flight = (self.stages // 2 + 1) * self.keys * (2 * job.width * job.stored_bytes + 16)
        return operands * job.operand_bytes + in_flight

    def smaller(self) -> Iterator["AttentionTiles"]:
        yield self
        if self.stages > 2:
            yield from attrs.evolve(self, stages=self.stages - 1).smaller()
        elif self.rows > max(self.keys, SMALLEST_TILE):
            yield from attrs.evolve(self, rows=self.rows // 2, warps=min(self.warps, 4)).smaller()
        elif self.keys > SMALLEST_TILE:
            yield from attrs.evolve(self, keys=self.keys // 2).smaller()
        elif self.stages > 1:
            yield attrs.evolve(self, stages=1)


@attrs.frozen
class MatmulJob:
    outputs: int
    inputs: int
    operand_bytes: int
    normed: bool = False
    """Whether the kernel norms its inputs too."""


@attrs.frozen
class MatmulTiles:
    rows: int
    outputs: int
    depth: int
    """Bytes of each row that one turn of the loop reads."""
    warps: int
    stages: int

    def shared_memory(self, job: MatmulJob) -> int:
        return self.stages * (self.rows + self.outputs) * self.depth

    def smaller(self) -> Iterator["MatmulTiles"]:
        yield self
        if self.stages > 3:
            yield from attrs.evolve(self, stages=self.stages - 1).smaller()
        elif self.depth > 64:
            yield from attrs.evolve(self, depth=self.depth // 2).smaller()


@attrs.frozen
class GemvTiles:
    """For the product of a single row, or a few."""

    outputs: int
    depth: int
    warps: int


@attrs.frozen(kw_only=True)
class Tuning:
    shared_memory: int
    """The bytes that one program may use."""
    processors: int
    int8_dot: bool = True
    """Whether `tl.dot` sums int8 exactly. If not, short float sums stand in, exact too."""
    library_widens: bool = False
    """Whether `torch.mm` can write float32 from 16-bit operands."""
    ptx: bool = False
    """Whether a kernel may hold NVIDIA's assembly."""
    pdl: bool = False
    """Whether a kernel may start before the one before it has ended."""
    latent: LatentTuning = attrs.Factory(LatentTuning)
    """For latent attention and experts."""
    groups: GroupTuning = attrs.Factory(GroupTuning)
    """For grouped and FP8 weights."""
    recurrent: RecurrentTuning = attrs.Factory(RecurrentTuning)

    def decode(self, job: AttentionJob) -> AttentionTiles:
        return self.fit_attention(job, AttentionTiles(16, 32, warps=4, stages=2))

    def prefill(self, job: AttentionJob) -> AttentionTiles:
        if job.width > 256:  # so that the tile's sums stay in registers
            return self.fit_attention(job, AttentionTiles(32, 32, warps=8, stages=2))
        rows = 32 if job.operand_bytes == 4 else 64
        return self.fit_attention(job, AttentionTiles(rows, 32, warps=4, stages=2))

    def extend(self, job: AttentionJob) -> AttentionTiles:
        """For a few queries on a long context."""
        return self.prefill(job)

    def one_token(self, job: AttentionJob) -> tuple[AttentionTiles, int] | None:
        """Also the keys that a program reads ahead. None leaves such a step to `decode`."""
        return None

    def matmuls(self, job: MatmulJob) -> dict[int, MatmulTiles]:
        """Tiles by the fewest rows that they serve."""
        return {
            1: MatmulTiles(16, 32, 128, warps=4, stages=2),
            17: MatmulTiles(64, 64, 64, warps=4, stages=2),
        }

    def gemv(self, job: MatmulJob) -> GemvTiles | None:
        """None leaves a single row to `matmuls`."""
        return None

    def skinny(self, job: MatmulJob) -> dict[int, GemvTiles]:
        """Tiles for 16-bit products, by the most rows that they serve, rising."""
        return {}

    def expert_gemv(self, job: MatmulJob) -> GemvTiles | None:
        """For one token's experts, side by side."""
        return self.gemv(job)

    def library_rows(self, job: MatmulJob) -> int:
        """The fewest rows at which torch's float product is the faster."""
        return 1

    def row_warps(self, elements: int) -> int:
        """For a program that holds so many elements at once."""
        return max(1, min(16, elements // 512))

    def fit_attention(self, job: AttentionJob, wish: AttentionTiles) -> AttentionTiles:
        fitting = (t for t in wish.smaller() if t.shared_memory(job) <= self.shared_memory)
        # Gemma 4, which has such heads, overflows float16.
        return self._first(fitting, "--attention-backend reference" if job.width > 256 else _HALVES)

    def fit_matmul(self, job: MatmulJob, wish: MatmulTiles) -> MatmulTiles:
        return self._first(t for t in wish.smaller() if t.shared_memory(job) <= self.shared_memory)

    def fit_groups(self, job: GroupsJob, wish: GroupTiles) -> GroupTiles:
        return self._first(t for t in wish.smaller() if t.shared_memory(job) <= self.shared_memory)

    def _first(self, fitting: Iterable[_Tiles], cure: str = _HALVES) -> _Tiles:
        for tiles in fitting:
            return tiles
        raise HexinferError(
            f"No tile fits this device's {self.shared_memory} bytes of shared memory. "
            f"Run with {cure}."
        )
