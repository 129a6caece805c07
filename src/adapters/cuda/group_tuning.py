"""Tiles for grouped and FP8 weights on NVIDIA's tensor cores. They were timed on Hopper."""

import attrs

from ..shared.triton.groups.tuning import (
    Fp8Tiles,
    GroupGemvTiles,
    GroupsJob,
    GroupTiles,
    GroupTuning,
)
from ..shared.triton.launch import power_of_two


@attrs.frozen(kw_only=True)
class TensorCoreGroupTuning(GroupTuning):
    hopper: bool
    fp8: bool
    """Whether it has e4m3."""
    processors: int

    def matmuls(self, job: GroupsJob) -> dict[int, GroupTiles]:
        if job.operand_bytes == 4:
            return super().matmuls(job)
        if not self.hopper:
            return {
                1: GroupTiles(16, 64, 256, 2, 3, residents=4, by_quads=True),
                17: GroupTiles(64, 128, 64, 4, 3, by_quads=True),
            }
        wide, bits = self._is_wide(job), job.layout.bits
        # As many as fit in a processor's shared memory.
        residents = 3 if bits < 8 else 2
        few = GroupTiles(16, 64, 256, 4, 4, residents)
        return {
            1: GroupTiles(16, 128, 256, 4, 3) if wide and bits <= 4 else few,
            17: GroupTiles(32, 64, 256, 4, 3, residents),
            33: GroupTiles(64, 128, 128, 4, 3) if wide else GroupTiles(64, 64, 128, 4, 4),
            65: GroupTiles(128, 128, 128, 8, 3) if wide else GroupTiles(128, 64, 128, 4, 3),
        }

    def gemv(self, job: GroupsJob) -> GroupGemvTiles | None:
        if job.operand_bytes == 4 or (job.layout.fp8 and not self.fp8):
            return None
        outputs, warps = 8, 2
        if job.outputs < 32 * self.processors:  # it would leave too few loads in flight
            outputs, warps = (8, 4) if job.layout.bits == 8 else (4, 2)
        units = job.layout.inputs // job.layout.unit
        return GroupGemvTiles(outputs, min(warps, power_of_two(max(1, units // 32))))

    def library_rows(self, job: GroupsJob) -> int:
        return super().library_rows(job) if job.operand_bytes == 4 else 385

    def fp8_matmuls(self, job: GroupsJob, *, blocks: bool) -> tuple[Fp8Tiles, ...]:
        if not self.fp8:
            return ()
        if blocks:
            return (Fp8Tiles(257, 128, 128, warps=8, stages=3),)
        square = Fp8Tiles(65, 128, 128, warps=4, stages=3)
        if not self.hopper:
            return (square,)
        small = Fp8Tiles(33, 64, 64, warps=4, stages=6)
        if self._is_wide(job):
            return small, square, Fp8Tiles(129, 256, 128, warps=8, stages=4)
        return small, Fp8Tiles(257, 256, 128, warps=8, stages=4)

    def _is_wide(self, job: GroupsJob) -> bool:
        """Whether tiles of 128 outputs fill the device with no split."""
        return job.outputs >= 128 * self.processors
