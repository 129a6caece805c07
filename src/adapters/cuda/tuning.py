"""Tiles for NVIDIA's tensor cores. They were timed on Hopper, and shrink to fit other cards."""

import attrs
import torch

from ...domain.units import MIB
from ..shared.triton.launch import power_of_two
from ..shared.triton.recurrent.tuning import ChunkTiles, RecurrentTuning
from ..shared.triton.tuning import (
    AttentionJob,
    AttentionTiles,
    GemvTiles,
    MatmulJob,
    MatmulTiles,
    Tuning,
)
from .group_tuning import TensorCoreGroupTuning
from .latent_tuning import TensorCoreLatentTuning, WideningLatentTuning

# Triton uses no tensor cores below this.
_AMPERE = (8, 0)
_ADA = (8, 9)
_HOPPER = 9
# What a warp reads in one load.
_WARP_BYTES = 512
_ROUTER_OUTPUTS = 256
# With 64 rows, Hopper's operands of two widths take turns at one address, and ptxas 12.8 then
# leaves a descriptor unset.
_RECURRENT = RecurrentTuning(
    chunks=(ChunkTiles(32, 32, warps=4, stages=3), ChunkTiles(32, 32, warps=4, stages=2))
)


@attrs.frozen(kw_only=True)
class TensorCoreTuning(Tuning):
    hopper: bool

    def decode(self, job: AttentionJob) -> AttentionTiles:
        if job.operand_bytes == 4:
            return super().decode(job)
        # Many small programs hide each other's waits better than a few wide ones do.
        if job.width > 128:
            return self.fit_attention(job, AttentionTiles(16, 32, warps=4, stages=5))
        if job.stored_bytes == 1:
            return self.fit_attention(job, AttentionTiles(16, 64, warps=2, stages=5, residents=4))
        return self.fit_attention(job, AttentionTiles(16, 32, warps=2, stages=5, residents=3))

    def prefill(self, job: AttentionJob) -> AttentionTiles:
        if job.operand_bytes == 4 or job.width > 128:
            return super().prefill(job)
        if self.hopper and job.stored_bytes == 2:
            return self.fit_attention(job, AttentionTiles(256, 64, warps=8, stages=5))
        return self.fit_attention(job, AttentionTiles(128, 32, warps=4, stages=5))

    def extend(self, job: AttentionJob) -> AttentionTiles:
        if job.operand_bytes == 4 or job.width > 128 or not self.hopper:
            return self.prefill(job)
        return self.fit_attention(job, AttentionTiles(128, 64, warps=8, stages=5, residents=1))

    def one_token(self, job: AttentionJob) -> tuple[AttentionTiles, int] | None:
        if not self.hopper or job.width > 128 or (job.operand_bytes, job.stored_bytes) != (2, 2):
            return None
        # With more than 48 KiB of shared memory, it would slow the matmuls that start beside it.
        if job.width <= 64:
            return AttentionTiles(16, 64, warps=8, stages=5), 256
        return AttentionTiles(16, 32, warps=4, stages=5), 64

    def matmuls(self, job: MatmulJob) -> dict[int, MatmulTiles]:
        if job.operand_bytes == 4:
            # A router has few outputs, and wider tiles would leave most processors idle.
            narrow = {1: MatmulTiles(16, 16, 256, warps=4, stages=3)}
            return narrow if job.outputs <= _ROUTER_OUTPUTS else super().matmuls(job)
        square = MatmulTiles(128, 128, 128, warps=4, stages=3)
        # With few rows, the widest tile that still gives most processors a program.
        if self._fills(job, 128):
            few, some = MatmulTiles(16, 128, 256, 4, 3), MatmulTiles(64, 128, 128, 4, 5)
            return {1: few, 17: some, 65: square}
        if self._fills(job, 64):
            few, some = MatmulTiles(16, 64, 512, 4, 4), MatmulTiles(64, 64, 256, 4, 6)
        else:
            few, some = MatmulTiles(16, 32, 1024, 4, 4), MatmulTiles(64, 32, 512, 4, 4)
        return {1: few, 17: some, 65: MatmulTiles(64, 64, 128, 4, 6), 257: square}

    def gemv(self, job: MatmulJob) -> GemvTiles | None:
        if not self.hopper or job.inputs % 16:
            return None
        row_bytes, router = job.inputs * job.operand_bytes, job.outputs <= _ROUTER_OUTPUTS
        outputs = 8 if job.operand_bytes == 1 else 4
        # Gains take registers, and with fewer programs resident, less is read ahead.
        deepest = 2048 if job.operand_bytes == 1 or job.normed else 4096
        small = deepest == 4096 and job.outputs * row_bytes <= 16 * MIB
        if row_bytes > 4096 and (router or small):
            # A short kernel's time is mostly its turns, and the first is read ahead.
            return GemvTiles(2 if router else outputs, 8192, warps=8)
        depth = min(max(power_of_two(row_bytes), _WARP_BYTES), deepest)
        return GemvTiles(outputs, depth, warps=min(4, depth // _WARP_BYTES))

    def expert_gemv(self, job: MatmulJob) -> GemvTiles | None:
        """A program waits for its expert's number before its weights, so it takes more of them."""
        tiles = self.gemv(job)
        return attrs.evolve(tiles, outputs=8) if tiles and job.normed else tiles

    def skinny(self, job: MatmulJob) -> dict[int, GemvTiles]:
        if not self.hopper or job.operand_bytes != 2 or job.inputs % 16:
            return {}
        wide = self._fills(job, 128)
        if wide:
            few = GemvTiles(32, 512, warps=4)
        elif job.inputs > 4096 and not self._fills(job, 32):
            few = GemvTiles(16, 2048, warps=8)
        else:
            few = GemvTiles(16, 1024, warps=4)
        # With more rows, every program's reading of the inputs undoes the gain on other layers.
        if job.outputs <= job.inputs or self._fills(job, 256):
            return {8: few}
        return {8: few, 16: GemvTiles(16, 256, warps=2) if wide else GemvTiles(16, 512, warps=4)}

    def library_rows(self, job: MatmulJob) -> int:
        """cuBLAS wins, but for few rows of a very wide layer, or a small one that gains by PDL."""
        if not self.hopper or job.operand_bytes != 2:
            return 1
        if self._fills(job, 256):
            return 65
        small = job.inputs <= 4096 and job.inputs * job.outputs <= 1 << 24
        return 17 if small and self._fills(job, 16) else 1

    def _fills(self, job: MatmulJob, outputs: int) -> bool:
        return job.outputs / outputs >= 0.7 * self.processors


def is_hopper(capability: tuple[int, int] | None) -> bool:
    return capability is not None and capability[0] == _HOPPER


def choose_tuning(
    capability: tuple[int, int] | None, shared_memory: int, processors: int
) -> Tuning:
    """An AMD GPU has no `capability`."""
    if capability is None:
        return Tuning(shared_memory=shared_memory, processors=processors)
    portable = Tuning(
        shared_memory=shared_memory,
        processors=processors,
        int8_dot=capability >= _AMPERE,
        ptx=capability >= _AMPERE,
        library_widens="dtype_out" in torch.ops.aten.mm.overloads(),
    )
    if capability < _AMPERE:
        return attrs.evolve(
            portable, latent=WideningLatentTuning(), recurrent=RecurrentTuning(chunks=())
        )
    hopper = is_hopper(capability)
    groups = TensorCoreGroupTuning(hopper=hopper, fp8=capability >= _ADA, processors=processors)
    tuned = attrs.evolve(
        portable,
        latent=TensorCoreLatentTuning(hopper),
        groups=groups,
        recurrent=_RECURRENT,
        pdl=hopper,
    )
    return TensorCoreTuning(**attrs.asdict(tuned, recurse=False), hopper=hopper)
