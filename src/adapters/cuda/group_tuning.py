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
        return {
            1: GroupTiles(16, 128, 128, 4, 4, residents=3, ahead=1024),
            17: GroupTiles(64, 128, 128, 4, 3),
            65: GroupTiles(128, 128, 64, 8, 4, residents=1),
        }

    def gemv(self, job: GroupsJob) -> GroupGemvTiles | None:
        if job.operand_bytes == 4 or (job.layout.fp8 and not self.fp8):
            return None
        return GroupGemvTiles(8, warps=min(2, power_of_two(max(1, job.layout.groups // 32))))

    def library_rows(self, job: GroupsJob) -> int:
        return super().library_rows(job) if job.operand_bytes == 4 else 385

    def fp8_matmuls(self, job: GroupsJob, *, blocks: bool) -> tuple[Fp8Tiles, ...]:
        if not self.fp8:
            return ()
        return (Fp8Tiles(65, 128, 128, warps=8 if blocks else 4, stages=3),)
