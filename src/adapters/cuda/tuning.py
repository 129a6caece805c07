"""Tiles for NVIDIA's tensor cores. They were timed on Hopper, and shrink to fit other cards."""

import attrs
import torch

from ..triton_ops.tuning import AttentionJob, AttentionTiles, ProductJob, ProductTiles, Tuning

# Triton uses no tensor cores below this.
_AMPERE = (8, 0)
_HOPPER = 9


@attrs.frozen(kw_only=True)
class TensorCoreTuning(Tuning):
    hopper: bool

    def decode(self, job: AttentionJob) -> AttentionTiles:
        if job.operand_bytes == 4:
            return super().decode(job)
        return self.fit_attention(job, AttentionTiles(16, 64, warps=4, stages=3, residents=4))

    def prefill(self, job: AttentionJob) -> AttentionTiles:
        if job.operand_bytes == 4 or job.width > 128:
            return super().prefill(job)
        return self.fit_attention(job, AttentionTiles(128, 64, warps=8, stages=3))

    def products(self, job: ProductJob) -> dict[int, ProductTiles]:
        if job.operand_bytes == 4:
            return super().products(job)
        return {
            1: ProductTiles(16, 32, 512, warps=4, stages=4),
            17: ProductTiles(64, 32, 256, warps=4, stages=4),
            129: ProductTiles(128, 128, 128, warps=8, stages=3),
        }

    def library_rows(self, job: ProductJob) -> int:
        return 17 if self.hopper and job.operand_bytes == 2 else 1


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
        library_widens=capability >= _AMPERE and "dtype_out" in torch.ops.aten.mm.overloads(),
    )
    if capability < _AMPERE:
        return portable
    return TensorCoreTuning(**attrs.asdict(portable), hopper=capability[0] == _HOPPER)
