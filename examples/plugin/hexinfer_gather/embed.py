"""The op. `bind` checks its tensors and computes nothing; the command reads them on each run."""

from dataclasses import dataclass

from torch import Tensor

from hexinfer import HexinferError
from hexinfer.ports import Command, PackedWeight, StepShape, check_embed


@dataclass(frozen=True)
class _Gather:
    tokens: Tensor
    table: Tensor
    out: Tensor

    def run(self, shape: StepShape) -> None:
        if not 0 <= shape.tokens <= min(len(self.tokens), len(self.out)):
            raise HexinferError(f"{shape.tokens} rows do not fit the bound tensors.")
        try:
            self.out[: shape.tokens] = self.table.index_select(0, self.tokens[: shape.tokens])
        except IndexError:
            raise HexinferError(f"A token id is outside 0 to {len(self.table) - 1}.") from None


class GatherEmbed:
    def reads(self, weight: PackedWeight) -> bool:
        return False

    def bind(self, tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> Command:
        check_embed(tokens, table, out)
        if not isinstance(table, Tensor):
            raise HexinferError("This op reads no packed weight. Pass the table as a tensor.")
        return _Gather(tokens, table, out)
