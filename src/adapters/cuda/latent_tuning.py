"""NVIDIA's tiles for latent attention. `benchmarks/cuda_mla.py --sweep` times them."""

import attrs

from ..shared.triton.mla.tuning import LatentJob, LatentTiles, LatentTuning


@attrs.frozen
class WideningLatentTuning(LatentTuning):
    """With no tensor cores, Triton makes every operand float32."""

    def decode(self, job: LatentJob) -> LatentTiles:
        return LatentTiles(8, 16, warps=8, stages=1)

    def prefill(self, job: LatentJob) -> LatentTiles:
        return self.decode(job)

    def index(self, job: LatentJob) -> tuple[int, int]:
        return 16, 1


@attrs.frozen
class TensorCoreLatentTuning(LatentTuning):
    hopper: bool

    def decode(self, job: LatentJob) -> LatentTiles:
        if job.operand_bytes == 4:
            return super().decode(job)
        if job.heads > 32:
            return self.prefill(job)
        return LatentTiles(16, 32, warps=4, stages=5)

    def prefill(self, job: LatentJob) -> LatentTiles:
        if job.operand_bytes == 4:
            return super().prefill(job)
        if self.hopper:
            return LatentTiles(64, 32, warps=8, stages=5, residents=1)
        return LatentTiles(32, 32, warps=8, stages=5, residents=1)

    def index(self, job: LatentJob) -> tuple[int, int]:
        return super().index(job) if job.operand_bytes == 4 else (64, 3)

    def projections(self, job: LatentJob) -> dict[int, tuple[int, int, int]]:
        """For a few tokens, a tile is as deep as a latent, so that all its loads overlap."""
        tiles = super().projections(job)
        return {1: (16, 32, 1024), 33: tiles[1]} if self.hopper else tiles

    def one_token(self, job: LatentJob) -> tuple[LatentTiles, int, int] | None:
        if not self.hopper or job.heads > 32 or job.operand_bytes == 4:
            return None
        return LatentTiles(16, 32, warps=8, stages=5, residents=1), 32, 8
