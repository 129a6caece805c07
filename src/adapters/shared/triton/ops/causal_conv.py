"""The causal convolution op."""

from typing import Any

import attrs
from torch import Tensor

from .....domain.model.recurrent import ConvSpec
from .....ports import Command
from .....ports.ops.recurrent import ConvWeights, check_causal_conv
from .....ports.ops.state import StateBatch
from ..arguments import matrix
from ..batch import held_sequences
from ..kernels.recurrent.conv import conv_steps, conv_tiles
from ..launch import Launch, pieces
from ..recurrent.batch import most_sequences, most_tiles, recurrent_command, states
from ..target import Target


@attrs.frozen
class TritonCausalConv:
    _target: Target

    def bind(
        self,
        x: Tensor,
        spec: ConvSpec,
        weights: ConvWeights,
        batch: StateBatch,
        out: Tensor,
        *,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> Command:
        check_causal_conv(x, spec, weights, batch, out, gates)
        tuning, held = self._target.tuning, states(batch, spec.state)
        tiles, state_pieces = tuning.recurrent.conv, spec.state.pieces
        shared: dict[str, Any] = {
            "x": matrix(x),
            "gates": gates and tuple(map(matrix, gates)),
            "weight": matrix(weights.weight),
            "bias": weights.bias,
            "out": matrix(out),
            "batch": held,
            "C": spec,
            "PDL": tuning.pdl,
        }
        launch_steps = Launch(conv_steps, warps=1, **shared)
        launch_tiles = Launch(
            conv_tiles,
            warps=tiles.warps,
            SEQUENCES=held_sequences(most_sequences(held)),
            ROWS=tiles.rows,
            TURN=tiles.turn,
            SPAN=tiles.channels,
            **shared,
        )

        def by_steps(tokens: int, sequences: int, short: int) -> None:
            launch_steps(sequences * state_pieces, tokens, sequences, short)

        def by_tiles(tokens: int, sequences: int, short: int) -> None:
            down = most_tiles(tokens, sequences, short, tiles.rows)
            launch_tiles(down * pieces(spec.channels, tiles.channels), tokens, sequences, short)

        capacity = min(map(len, (x, out, *(gates or ()))))
        return recurrent_command(held, capacity, tuning.recurrent.short, by_steps, by_tiles)


def create(target: Target) -> TritonCausalConv:
    return TritonCausalConv(target)
