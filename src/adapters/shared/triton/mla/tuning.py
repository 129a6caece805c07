"""How latent attention is cut into tiles. These suit any device; an adapter may know better."""

from collections.abc import Iterator

import attrs

from .....domain.errors import HexinferError

_SMALLEST = 16


@attrs.frozen
class LatentJob:
    heads: int
    width: int
    """Of a latent and a rotary key, each rounded up to a power of two."""
    stored_bytes: int
    operand_bytes: int
    """Of an element in the cache, and in the products."""


@attrs.frozen
class LatentTiles:
    rows: int
    """Each is one query head of one token."""
    keys: int
    warps: int
    stages: int
    residents: int = 2
    """The programs that a decode step aims to give each processor."""
    turned: bool = False
    """Both products are transposed."""

    def shared_memory(self, job: LatentJob) -> int:
        """An upper bound: the queries, the weights, the loads in flight and a converted tile."""
        # The block table's loads take half of the stages, and wide products hold a tile longer.
        buffers = self.stages // 2 + (self.stages > 1 and (self.turned or self.rows >= 64))
        copied = job.stored_bytes != job.operand_bytes or not buffers
        operands = self.rows * (job.width + self.keys) + copied * self.keys * job.width
        in_flight = buffers * self.keys * (job.width * job.stored_bytes + 16)
        return operands * job.operand_bytes + in_flight

    def smaller(self) -> Iterator["LatentTiles"]:
        yield self
        if self.stages > 3:
            yield from attrs.evolve(self, stages=3).smaller()
        elif self.rows > max(self.keys, _SMALLEST):
            yield from attrs.evolve(self, rows=self.rows // 2).smaller()
        elif self.keys > _SMALLEST:
            yield from attrs.evolve(self, keys=self.keys // 2).smaller()
        elif self.stages > 1:
            yield from attrs.evolve(self, stages=1).smaller()
        elif self.rows == _SMALLEST:
            yield attrs.evolve(self, rows=_SMALLEST // 2)  # for float32 in 64 KiB

    def fitted(self, job: LatentJob, shared_memory: int) -> "LatentTiles":
        for tiles in self.smaller():
            if tiles.shared_memory(job) <= shared_memory:
                return tiles
        raise HexinferError(
            f"No tile of latents fits this device's {shared_memory} bytes of shared memory. "
            "Run with --dtype float16 --kv-cache-dtype float16."
        )


@attrs.frozen
class LatentTuning:
    """Wishes, which are then shrunk to fit."""

    def decode(self, job: LatentJob) -> LatentTiles:
        """For one token's heads: in decode, and over selected slots."""
        return LatentTiles(16, 16, warps=8, stages=1)

    def prefill(self, job: LatentJob) -> LatentTiles:
        return LatentTiles(16, 16, warps=8, stages=1)

    def index(self, job: LatentJob) -> tuple[int, int]:
        """The keys in a tile of the indexer's, and its stages."""
        return (16, 1) if job.operand_bytes == 4 else (64, 1)

    def projections(self, job: LatentJob) -> dict[int, tuple[int, int, int]]:
        """A tile's tokens, outputs and bytes of depth, by the fewest tokens that it serves."""
        return {1: (64, 64, 128)}

    def one_token(self, job: LatentJob) -> tuple[LatentTiles, int, int] | None:
        """For a step of one token. Then the outputs and warps of a program that merges and expands.

        None treats it as any other.
        """
        return None
