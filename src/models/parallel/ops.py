"""The embedding and linear ops of one rank among several, behind the ports that a model knows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import DType
from ...domain.errors import HexinferError
from ...domain.planning.plan import Plan
from ...ports import (
    Command,
    Device,
    EmbedOp,
    Int8SumsOp,
    LinearOp,
    Norm,
    PackedWeight,
    Runtime,
    StepShape,
    Weight,
    check_linear,
)
from ...ports.collective import Collective

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_Step = Callable[[int], None]
"""Works on so many rows."""


@attrs.frozen(kw_only=True, eq=False)
class SplitWeight:
    """This rank's part of a layer whose whole result every rank needs."""

    part: PackedWeight
    inputs: int
    outputs: int
    input_shares: Sequence[range] | None
    """Where each rank's inputs go, if they must be gathered."""
    output_shares: Sequence[range] | None
    """The outputs that each rank computes. None if each has a term of all of them."""
    int8_sums: bool
    """Those terms are int32, and `part` is a share for the int8 sums op."""

    @property
    def nbytes(self) -> int:
        return self.part.nbytes


@attrs.frozen(eq=False)
class SplitTable:
    """The rows of the embedding table that this rank holds."""

    part: Tensor | PackedWeight
    tokens: range
    inputs: int
    outputs: int

    @property
    def nbytes(self) -> int:
        return self.part.nbytes


def split_runtime(runtime: Runtime, collective: Collective, plan: Plan) -> Runtime:
    """Its ops take what the `WeightLoader` of `plan` loads."""
    exchange = _Exchange(runtime.device, collective, plan)
    return attrs.evolve(
        runtime,
        embed=_SplitEmbed(runtime.embed, runtime.device, collective),
        linear=_SplitLinear(
            runtime.linear, runtime.int8_sums, collective, exchange, plan.rank, plan.ranks
        ),
    )


@attrs.frozen
class _Command:
    _function: Callable[[StepShape], None]

    def run(self, shape: StepShape) -> None:
        self._function(shape)


class _Exchange:
    """Joins the ranks' columns. Commands run one at a time, so all share its buffers."""

    def __init__(self, device: Device, collective: Collective, plan: Plan) -> None:
        self._device, self._collective = device, collective
        sizes = plan.sharding.exchange_bytes(plan.whole_model, plan.limits, plan.activation_dtype)
        self._memory = {
            purpose: device.zeros((nbytes,), DType.UINT8)
            for purpose, nbytes in sizes._asdict().items()
        }
        self._rank = plan.rank

    def buffer(self, purpose: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        nbytes = rows * width * dtype.itemsize
        if len(self._memory[purpose]) < nbytes:
            self._memory[purpose] = self._device.zeros((nbytes,), DType.UINT8)
        return self._memory[purpose][:nbytes].view(dtype).view(rows, width)

    def gather(self, shares: Sequence[range], out: Tensor) -> tuple[Tensor, _Step]:
        """Where to write this rank's columns, and the step that fills `out` with everyone's."""
        import torch

        size, widest = len(shares), max(map(len, shares))
        sent = self.buffer("sent", len(out), widest, out.dtype)
        received = self.buffer("received", size * len(out), widest, out.dtype)

        def step(rows: int) -> None:
            filled = received[: size * rows]
            self._collective.all_gather(filled.view(-1), sent[:rows].view(-1))
            parts = zip(filled.split(rows), shares, strict=True)
            torch.cat([part[:, : len(share)] for part, share in parts], 1, out=out[:rows])

        return sent[:, : len(shares[self._rank])], step


@attrs.frozen
class _SplitLinear:
    _op: LinearOp
    _int8: Int8SumsOp
    _collective: Collective
    _exchange: _Exchange
    _rank: int
    _size: int

    def pack(self, parts: Sequence[Weight]) -> PackedWeight:
        return self._op.pack(parts)

    def bind(
        self,
        x: Tensor,
        weight: PackedWeight,
        out: Tensor,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Command:
        if not isinstance(weight, SplitWeight):
            return self._op.bind(x, weight, out, norm=norm, residual=residual, rows=rows)
        spread = weight.input_shares is not None or weight.output_shares is None
        if spread and (norm is not None or rows is not None):
            raise HexinferError("A layer that is split by its inputs takes no norm and no rows.")
        check_linear(x, weight, out, norm, residual, rows)
        if weight.int8_sums:
            return self._bind_int8(x, weight.part, out, residual)
        if weight.output_shares is None:
            return self._bind_summed(x, weight.part, out, residual)

        fetch = None
        if weight.input_shares is not None:
            x, fetch = self._gathered(x, weight.input_shares)
        own = weight.output_shares[self._rank]
        part, publish = self._exchange.gather(weight.output_shares, out)
        added = None if residual is None else residual[:, own.start : own.stop]
        matmul = self._op.bind(x, weight.part, part, norm=norm, residual=added, rows=rows)

        def run(shape: StepShape) -> None:
            if count := shape.tokens if rows is None else shape.samples:
                if fetch:
                    fetch(count)
                matmul.run(shape)
                publish(count)

        return _Command(run)

    def _gathered(self, x: Tensor, shares: Sequence[range]) -> tuple[Tensor, _Step]:
        whole = self._exchange.buffer("joined", len(x), shares[-1].stop, x.dtype)
        part, gather = self._exchange.gather(shares, whole)

        def step(rows: int) -> None:
            part[:rows].copy_(x[:rows])
            gather(rows)

        return whole, step

    def _bind_int8(
        self, x: Tensor, weight: PackedWeight, out: Tensor, residual: Tensor | None
    ) -> Command:
        """Every rank finishes the same total, so each has the bias and the residual once."""
        import torch

        extremes = self._exchange.buffer("extremes", len(x), 2 * self._size, torch.float32)
        sums = self._exchange.buffer("joined", len(x), weight.outputs, torch.int32)
        pairs = [range(2 * rank, 2 * rank + 2) for rank in range(self._size)]
        own, swap = self._exchange.gather(pairs, extremes)
        measure = self._int8.extremes(x, weight, own)
        multiply = self._int8.sums(x, weight, extremes, sums)
        finish = self._int8.finish(sums, weight, extremes, out, residual=residual)

        def run(shape: StepShape) -> None:
            if shape.tokens:
                measure.run(shape)
                swap(shape.tokens)
                multiply.run(shape)
                self._collective.all_reduce(sums[: shape.tokens])
                finish.run(shape)

        return _Command(run)

    def _bind_summed(
        self, x: Tensor, weight: PackedWeight, out: Tensor, residual: Tensor | None
    ) -> Command:
        """Rank 0 alone adds the residual, as it alone has the bias."""
        _check_dense(out)
        matmul = self._op.bind(x, weight, out, residual=None if self._rank else residual)

        def run(shape: StepShape) -> None:
            if shape.tokens:
                matmul.run(shape)
                self._collective.all_reduce(out[: shape.tokens])

        return _Command(run)


@attrs.frozen
class _SplitEmbed:
    _op: EmbedOp
    _device: Device
    _collective: Collective

    def reads(self, weight: PackedWeight) -> bool:
        return self._op.reads(weight)

    def bind(self, tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> Command:
        import torch

        if not isinstance(table, SplitTable):
            raise HexinferError("With several ranks, load the table with `embedding_and_head`.")
        _check_dense(out)
        held, places = table.tokens, self._device.zeros(tokens.shape, DType.INT32)
        look_up = self._op.bind(places, table.part, out)

        def run(shape: StepShape) -> None:
            if not (count := shape.tokens):
                return
            if self._device.asynchronous:  # tokens in flight are only on rank 0, which samples
                self._collective.broadcast(tokens[:count])
            wanted = tokens[:count] - held.start
            torch.clamp(wanted, 0, len(held) - 1, out=places[:count])
            look_up.run(shape)
            # Adding -0 changes no number, not even a zero's sign.
            out[:count].masked_fill_((wanted != places[:count])[:, None], -0.0)
            self._collective.all_reduce(out[:count])

        return _Command(run)


def _check_dense(out: Tensor) -> None:
    if not out.is_contiguous():
        raise HexinferError("The ranks sum only into a whole buffer. Give `out` one of its own.")
