"""What a recurrent op keeps for each sequence, whatever its length."""

import attrs


@attrs.frozen
class StateSpec:
    """float32 values in equal pieces, such as heads. A piece is never cut across blocks."""

    pieces: int
    piece_size: int
    sections: tuple[int, ...] = (1,)
    """The relative widths of the parts, such as q, k and v, of which each rank has a share."""

    @property
    def bytes(self) -> int:
        return 4 * self.pieces * self.piece_size
