"""The embedding, linear, norm and experts ops of one rank among several, behind the usual ports."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import DType
from ...domain.errors import HexinferError
from ...domain.model.experts import ExpertsSpec
from ...domain.planning.plan import Plan
from ...ports import (
    RMS_NORM,
    Command,
    Device,
    EmbedOp,
    Expert,
    ExpertsOp,
    Int8SumsOp,
    LinearOp,
    Norm,
    OpName,
    PackedWeight,
    RMSNormOp,
    Router,
    Runtime,
    StepShape,
    Weight,
    check_linear,
)
from ...ports.collective import Collective
from ...ports.ops.linear import EMBED, LINEAR
from ...ports.ops.lora import LORA
from .exchange import Exchange, SplitCommand
from .lora import GatheringLora

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(kw_only=True, eq=False)
class SplitWeight:
    """This rank's part of a layer whose whole result every rank needs."""

    part: PackedWeight
    inputs: int
    outputs: int
    input_shares: Sequence[range] | None
    """Where each rank's inputs go, if they must be gathered."""
    input_tiles: int = 1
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


@attrs.frozen(eq=False)
class SplitNorm(Norm):
    """A norm over rows of which each rank has a share."""

    shares: Sequence[range]


def split_runtime(runtime: Runtime, collective: Collective, plan: Plan) -> Runtime:
    """Its ops take what the `WeightLoader` of `plan` loads."""
    exchange = Exchange(runtime.device, collective, plan)
    linear = _SplitLinear(
        runtime.linear, runtime.int8_sums, collective, exchange, plan.rank, plan.ranks
    )
    for name in {OpName[ExpertsOp](spec.op) for spec in plan.model.experts}:
        runtime = runtime.replacing(name, _SplitExperts(runtime[name], collective, exchange))
    return (
        runtime.replacing(EMBED, _SplitEmbed(runtime.embed, runtime.device, collective))
        .replacing(LINEAR, linear)
        .replacing(LORA, GatheringLora(runtime[LORA], exchange))
        .replacing(RMS_NORM, _SplitRMSNorm(runtime[RMS_NORM], exchange, plan.rank))
    )


@attrs.frozen
class _SplitLinear:
    _op: LinearOp
    _int8: Int8SumsOp
    _collective: Collective
    _exchange: Exchange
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
        check_linear(x, weight, out, norm, residual, rows)
        if weight.int8_sums:
            return self._bind_int8(x, weight.part, out, residual)
        if weight.output_shares is None:
            return self._bind_summed(x, weight.part, out, residual)

        fetch = None
        if weight.input_shares is not None:
            x, fetch = self._exchange.gathered(x, weight.input_shares, weight.input_tiles)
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

        return SplitCommand(run, [matmul])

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

        return SplitCommand(run, [measure, multiply, finish])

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

        return SplitCommand(run, [matmul])


@attrs.frozen
class _SplitExperts:
    """Every rank routes alike, and has a term of each expert's result."""

    _op: ExpertsOp
    _collective: Collective
    _exchange: Exchange

    def pack(
        self,
        spec: ExpertsSpec,
        router: Router,
        experts: Iterable[Expert],
        *,
        quantize: bool = False,
    ) -> PackedWeight:
        return self._op.pack(spec, router, experts, quantize=quantize)

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        terms = self._exchange.buffer("joined", len(out), weight.outputs, out.dtype)
        add = self._op.bind(x, weight, terms, norm=norm)

        def run(shape: StepShape) -> None:
            if rows := shape.tokens:
                terms[:rows].zero_()
                add.run(shape)
                self._collective.all_reduce(terms[:rows])
                out[:rows] += terms[:rows]

        return SplitCommand(run, [add])


@attrs.frozen
class _SplitRMSNorm:
    """Each rank norms the whole row, so the sum of squares has the bits that it has at size 1."""

    _op: RMSNormOp
    _exchange: Exchange
    _rank: int

    def bind(
        self, x: Tensor, norm: Norm, out: Tensor, *, residual: Tensor | None = None
    ) -> Command:
        if not isinstance(norm, SplitNorm):
            return self._op.bind(x, norm, out, residual=residual)
        whole, fetch = self._exchange.gathered(x, norm.shares)
        normalise, own = self._op.bind(whole, norm, whole), norm.shares[self._rank]

        def run(shape: StepShape) -> None:
            if rows := shape.tokens:
                fetch(rows)
                normalise.run(shape)
                out[:rows] = whole[:rows, own.start : own.stop]

        return SplitCommand(run, [normalise])


@attrs.frozen
class _SplitEmbed:
    _op: EmbedOp
    _device: Device
    _collective: Collective

    def reads(self, weight: PackedWeight) -> bool:
        return self._op.reads(weight)

    def bind(self, tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> Command:
        import torch

        assert isinstance(table, SplitTable)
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

        return SplitCommand(run, [look_up])


def _check_dense(out: Tensor) -> None:
    if not out.is_contiguous():
        raise HexinferError("The ranks sum only into a whole buffer. Give `out` one of its own.")
