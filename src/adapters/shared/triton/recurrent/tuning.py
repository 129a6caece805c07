"""How the recurrent ops are cut into tiles. These suit any device; an adapter may know better."""

import attrs


@attrs.frozen
class ConvTiles:
    rows: int
    turn: int
    """The rows that a program holds at once."""
    channels: int
    warps: int


@attrs.frozen
class StepTiles:
    values: int
    """The columns of a head's state that a program holds."""
    warps: int


@attrs.frozen
class ChunkTiles:
    rows: int
    values: int
    warps: int
    stages: int

    def shared_memory(self, keys: int) -> int:
        """An upper bound: the loads in flight, and the operands that are made from the state."""
        loaded = self.rows * (2 * (2 * keys + 2 * self.rows + self.values) + 16)
        return self.stages * loaded + 4 * self.values * (keys + self.rows)


@attrs.frozen(kw_only=True)
class RecurrentTuning:
    short: int = 16
    """A sequence with no more rows than this in a step goes a token at a time."""
    conv: ConvTiles = ConvTiles(64, 8, 256, warps=4)
    steps: StepTiles = StepTiles(32, warps=4)
    chunks: tuple[ChunkTiles, ...] = (ChunkTiles(32, 32, warps=4, stages=1),)
    """The best first. If none fits, prompts go a token at a time too."""
