"""How grouped layers are cut into tiles. These suit any device; an adapter may know better."""

from collections.abc import Iterator

import attrs

from .layout import GroupLayout

MOST_SPLITS = 8


@attrs.frozen
class GroupsJob:
    outputs: int
    layout: GroupLayout
    operand_bytes: int


@attrs.frozen
class GroupTiles:
    rows: int
    outputs: int
    depth: int
    """The inputs of one turn of the loop."""
    warps: int
    stages: int
    residents: float = 2
    """The inputs are split until each processor has about this many programs."""
    by_quads: bool = False
    """For a `dot` that gives each thread four neighbouring inputs, as Triton's `mma.sync` does."""

    def shared_memory(self, job: GroupsJob) -> int:
        """An upper bound on the loads in flight. Codes get two more bits, for their factors."""
        weights = self.outputs * (self.depth * (job.layout.bits + 2) // 8 + 8)
        return self.stages * (weights + self.rows * self.depth * job.operand_bytes)

    def smaller(self) -> Iterator["GroupTiles"]:
        yield self
        if self.stages > 3:
            yield from attrs.evolve(self, stages=self.stages - 1).smaller()
        elif self.depth > 32:
            yield from attrs.evolve(self, depth=self.depth // 2).smaller()


@attrs.frozen
class GroupGemvTiles:
    """For a single row."""

    outputs: int
    warps: int


@attrs.frozen
class Fp8Tiles:
    """For e4m3 on both sides."""

    fewest_rows: int
    rows: int
    outputs: int
    warps: int
    stages: int


class GroupTuning:
    def matmuls(self, job: GroupsJob) -> dict[int, GroupTiles]:
        """Tiles by the fewest rows that they serve."""
        return {1: GroupTiles(16, 32, 64, 4, 2), 17: GroupTiles(64, 64, 32, 4, 2)}

    def gemv(self, job: GroupsJob) -> GroupGemvTiles | None:
        """It takes NVIDIA's assembly. None leaves a single row to `matmuls`."""
        return None

    def library_rows(self, job: GroupsJob) -> int:
        """The fewest rows for which it pays to decode the layer, and use torch's matmul."""
        return 129

    def fp8_matmuls(self, job: GroupsJob, *, blocks: bool) -> tuple[Fp8Tiles, ...]:
        """With `blocks`, an output's scale changes along its inputs."""
        return ()
