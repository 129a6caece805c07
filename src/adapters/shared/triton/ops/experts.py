"""The experts op."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from .....domain.errors import HexinferError
from .....domain.model.experts import ExpertsSpec
from .....ports import Command, Norm, PackedWeight, StepShape, Weight
from .....ports.ops.checks import FOREIGN_WEIGHT
from .....ports.ops.experts import Expert, Router
from .....ports.ops.latent_checks import check_experts, checked_experts
from ..arguments import matrix, triton_dtype
from ..kernels.experts import combine, group, grouped_matmul, route
from ..kernels.gemv import pair_gemv
from ..launch import DeviceCommand, Launch, Step, pieces, power_of_two, within
from ..packing import Panel, Prepared, Scheme, bind_prepare, pack
from ..target import Target
from ..tuning import MatmulJob, MatmulTiles
from .linear import TritonLinear

_SPAN = 1024


@attrs.frozen(eq=False)
class _Stack:
    """One layer of every expert: [experts, outputs, inputs]."""

    scheme: Scheme
    pairs: bool
    values: Tensor
    scales: Tensor | None


@attrs.frozen(eq=False)
class _Packed:
    spec: ExpertsSpec
    router: PackedWeight
    bias: Tensor | None
    stacks: tuple[_Stack, ...]
    """Gate and up, and then down."""

    @property
    def inputs(self) -> int:
        return self.spec.width

    @property
    def outputs(self) -> int:
        return self.spec.width

    @property
    def nbytes(self) -> int:
        held = (self.router, self.bias, *(t for s in self.stacks for t in (s.values, s.scales)))
        return sum(each.nbytes for each in held if each is not None)


class _Groups(NamedTuple):
    experts: Tensor
    order: Tensor
    starts: Tensor
    counts: Tensor


@attrs.frozen
class TritonExperts:
    _target: Target

    def pack(
        self,
        spec: ExpertsSpec,
        router: Router,
        experts: Iterable[Expert],
        *,
        quantize: bool = False,
    ) -> PackedWeight:
        target = self._target

        def panel(*parts: Weight) -> Panel:
            return pack(target, parts, gated=len(parts) == 2).panels[0]

        def stack(like: Panel) -> _Stack:
            shape = (spec.count, *like.values.shape)
            scales = target.zeros(shape[:2], torch.float32) if quantize else None
            return _Stack(like.scheme, like.pairs, target.zeros(shape, like.values.dtype), scales)

        stacks: tuple[_Stack, ...] = ()
        for index, expert in enumerate(checked_experts(spec, router, experts)):
            gate, up, down = expert.weights(quantize=quantize)
            panels = (panel(gate, up), panel(down))
            stacks = stacks or tuple(map(stack, panels))
            for source, into in zip(panels, stacks, strict=True):
                into.values[index] = source.values
                if source.scales is not None and into.scales is not None:
                    into.scales[index] = source.scales
        bias = router.bias
        bias = None if bias is None else target.zeros(bias.shape, bias.dtype).copy_(bias)
        return _Packed(
            spec, pack(target, [Weight(values=router.weight)], gated=False), bias, stacks
        )

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        if not isinstance(weight, _Packed):
            raise HexinferError(FOREIGN_WEIGHT)
        spec, (gate_up, down), scratch = weight.spec, weight.stacks, self._target.scratch
        check_experts(x, spec, out, norm)
        x = x[: len(out)]
        pairs = len(x) * spec.chosen
        logits = scratch("router logits", (len(x), spec.count), torch.float32)
        experts = scratch("pair experts", (pairs,), torch.int32)
        shares = scratch("pair shares", (pairs,), torch.float32)
        inner = scratch("pair inner", (pairs, spec.inner), x.dtype)
        results = scratch("pair results", (pairs, spec.width), x.dtype)
        groups = _Groups(
            experts,
            scratch("pair order", (pairs,), torch.int32),
            scratch("expert starts", (spec.count,), torch.int32),
            scratch("expert counts", (spec.count,), torch.int32),
        )
        router = TritonLinear(self._target).bind(x, weight.router, logits, norm=norm)
        launch_route = Launch(
            route,
            warps=1,
            logits=matrix(logits),
            bias=weight.bias,
            experts=experts,
            shares=shares,
            R=spec,
            GROUPS=power_of_two(spec.groups),
            MEMBERS=power_of_two(spec.group_size),
            CHOSEN=power_of_two(spec.chosen),
            PDL=self._target.tuning.pdl,
        )
        launch_group = Launch(group, warps=4, SPAN=_SPAN, **groups._asdict())
        steps = [
            *self._bind_layer(spec, x, gate_up, inner, groups, norm),
            *self._bind_layer(spec, inner, down, results, groups),
        ]
        launch_combine = Launch(
            combine,
            warps=4,
            results=matrix(results),
            shares=shares,
            out=matrix(out),
            R=spec,
            SPAN=_SPAN,
            PDL=self._target.tuning.pdl,
        )

        def queue(shape: StepShape) -> None:
            if tokens := within(shape.tokens, len(x)):
                router.run(shape)
                launch_route(tokens)
                launch_group(spec.count, tokens * spec.chosen)
                for step in steps:
                    step(tokens)
                launch_combine(tokens * pieces(spec.width, _SPAN))

        return DeviceCommand(queue)

    def _bind_layer(
        self,
        spec: ExpertsSpec,
        x: Tensor,
        stack: _Stack,
        out: Tensor,
        groups: _Groups,
        norm: Norm | None = None,
    ) -> list[Step]:
        """Gate and up read a row for each token, and down one for each pair."""
        if stack.scales is None and norm is None:
            return [self._bind_matmul(spec, Prepared(x), stack, out, groups)]
        scratch, name = self._target.scratch, "token" if stack.pairs else "pair"
        if stack.scales is None:
            prepared = Prepared(scratch(f"{name} input", x.shape, x.dtype))
        else:
            prepared = Prepared(
                scratch(f"{name} input", x.shape, torch.int8),
                scratch(f"{name} scales", (len(x),), torch.float32),
                scratch(f"{name} zero points", (len(x),), torch.int32),
            )
        prepare = bind_prepare(self._target, x, stack.scheme, prepared, norm)
        return [
            lambda tokens: prepare(tokens if stack.pairs else tokens * spec.chosen),
            self._bind_matmul(spec, prepared, stack, out, groups),
        ]

    def _bind_matmul(
        self, spec: ExpertsSpec, x: Prepared, stack: _Stack, out: Tensor, groups: _Groups
    ) -> Step:
        tuning, (_, outputs, inputs) = self._target.tuning, stack.values.shape
        operand = x.values.dtype if x.values.dtype == stack.values.dtype else torch.float32
        if operand == torch.int8 and not tuning.int8_dot:
            operand = torch.float16
        # Even one token keeps this many outputs busy.
        job = MatmulJob(outputs * spec.chosen, inputs, operand.itemsize)

        def busy_rows(tokens: int) -> int:
            """What a popular expert gets: twice the mean."""
            return min(tokens, pieces(2 * tokens * spec.chosen, spec.count))

        shared: dict[str, Any] = {
            "x": matrix(x.values),
            "scales": x.scales,
            "weights": stack.values,
            "weight_scales": stack.scales,
            "out": matrix(out),
            "SHARED": spec.chosen if stack.pairs else 1,
            "N": outputs,
            "K": inputs,
            "PAIRS": stack.pairs,
        }

        def bind(tiles: MatmulTiles) -> Step:
            launch = Launch(
                grouped_matmul,
                warps=tiles.warps,
                stages=tiles.stages,
                order=groups.order,
                starts=groups.starts,
                counts=groups.counts,
                COUNT=spec.count,
                COUNT_WIDTH=power_of_two(spec.count),
                OPERAND=triton_dtype(operand),
                ROWS=tiles.rows,
                OUTPUTS=tiles.outputs,
                DEPTH=tiles.depth // operand.itemsize,
                **shared,
            )

            def step(tokens: int) -> None:
                pairs = tokens * spec.chosen
                most_tiles = min(pairs, pairs // tiles.rows + spec.count)
                launch(most_tiles * pieces(outputs, tiles.outputs))

            return step

        steps = {
            fewest: bind(tuning.fit_matmul(job, tiles))
            for fewest, tiles in tuning.matmuls(job).items()
            if fewest <= busy_rows(len(out) // spec.chosen)
        }

        def grouped(tokens: int) -> None:
            steps[max(n for n in steps if n <= busy_rows(tokens))](tokens)

        if (row_tiles := tuning.gemv(job)) is None:
            return grouped
        by_pair = Launch(
            pair_gemv,
            warps=row_tiles.warps,
            experts=groups.experts,
            OUTPUTS=row_tiles.outputs,
            DEPTH=row_tiles.depth // stack.values.itemsize,
            PDL=tuning.pdl,
            **shared,
        )
        programs = spec.chosen * pieces(outputs, row_tiles.outputs)
        # Up to here, few pairs have an expert in common.
        few = max(1, spec.count // (4 * spec.chosen))
        return lambda tokens: by_pair(tokens * programs) if tokens <= few else grouped(tokens)


def create(target: Target) -> TritonExperts:
    return TritonExperts(target)
