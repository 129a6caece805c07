"""The experts op."""

from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from .....domain.errors import HexinferError
from .....domain.model.experts import ExpertsSpec
from .....ports import Command, Norm, PackedWeight, StepShape, Weight
from .....ports.ops.checks import FOREIGN_WEIGHT
from .....ports.ops.experts import Expert, PackedExperts, Router, router_norm
from .....ports.ops.latent_checks import check_experts, checked_experts
from ..arguments import matrix
from ..experts.matmul import ExpertLayers, Routes
from ..experts.packing import stack_experts
from ..kernels.experts import combine, group, route
from ..launch import DeviceCommand, Launch, by_rows, in_turn, pieces, power_of_two, within
from ..packing import Panel, pack
from ..target import Target
from .linear import TritonLinear

_SPAN = 1024


@attrs.frozen(eq=False)
class _Packed(PackedExperts):
    router: PackedWeight
    bias: Tensor | None
    gains: Tensor | None
    scales: Tensor | None
    stacks: tuple[Panel, ...]

    @property
    def nbytes(self) -> int:
        held = (self.router, self.bias, self.gains, self.scales, *self.stacks)
        return sum(each.nbytes for each in held if each is not None)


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
        checked = checked_experts(spec, router, experts)
        stacks = stack_experts(target, len(spec.held), checked, quantize=quantize)
        bias, gains, scales = (
            None if each is None else target.zeros(each.shape, each.dtype).copy_(each)
            for each in (router.bias, router.gains, router.scales)
        )
        logits = pack(target, [Weight(values=router.weight, bias=router.logit_bias)], gated=False)
        return _Packed(spec, logits, bias, gains, scales, stacks)

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        if not isinstance(weight, _Packed):
            raise HexinferError(FOREIGN_WEIGHT)
        spec, (*first, down), scratch = weight.spec, weight.stacks, self._target.scratch
        check_experts(x, spec, out, norm)
        x = x[: len(out)]
        pairs, held = len(x) * spec.chosen, len(spec.held)
        logits = scratch("router logits", (len(x), spec.count), torch.float32)
        experts = scratch("pair experts", (pairs,), torch.int32)
        shares = scratch("pair shares", (pairs,), torch.float32)
        inner = scratch("pair inner", (pairs, spec.inner), x.dtype)
        results = scratch("pair results", (pairs, spec.width), x.dtype)
        routes = Routes(
            experts,
            scratch("pair order", (pairs,), torch.int32),
            scratch("expert starts", (held,), torch.int32),
            scratch("expert counts", (held,), torch.int32),
        )
        routing = router_norm(weight.gains, norm)
        router = TritonLinear(self._target).bind(x, weight.router, logits, norm=routing)
        launch_route = Launch(
            route,
            warps=1,
            logits=matrix(logits),
            bias=weight.bias,
            scales=weight.scales,
            experts=experts,
            shares=shares,
            R=spec,
            GROUPS=power_of_two(spec.groups),
            MEMBERS=power_of_two(spec.group_size),
            PDL=self._target.tuning.pdl,
        )
        launch_group = Launch(
            group, warps=4, SPAN=_SPAN, PDL=self._target.tuning.pdl, **routes._asdict()
        )
        binder = ExpertLayers(self._target, spec, routes)
        bind, gate, layers = binder.bind, None, []
        if len(first) == 2:
            gate = scratch("gate", inner.shape, torch.float32)
            layers.append(bind(x, first[0], gate, norm, first=True))
        layers += [
            bind(x, first[-1], inner, norm, gate, first=not layers),
            bind(inner, down, results),
        ]
        launch_combine = Launch(
            combine,
            warps=4,
            results=matrix(results),
            experts=experts,
            shares=shares,
            out=matrix(out),
            R=spec,
            SPAN=_SPAN,
            PDL=self._target.tuning.pdl,
        )

        def add_up(tokens: int) -> None:
            launch_combine(tokens * pieces(spec.width, _SPAN))

        grouped = [lambda tokens: launch_group(held, tokens * spec.chosen)]
        steps = {1: in_turn(*grouped, *(layer.grouped for layer in layers), add_up)}
        by_pair = [layer.by_pair for layer in layers if layer.by_pair]
        if len(by_pair) == len(layers) and held == spec.count:
            last = binder.bind_combined(inner, down, shares, out) or in_turn(by_pair[-1], add_up)
            # Up to here, few pairs have an expert in common.
            few = max(1, spec.count // (4 * spec.chosen))
            steps = {1: in_turn(*by_pair[:-1], last), few + 1: steps[1]}
        multiply = by_rows(steps)

        def queue(shape: StepShape) -> None:
            if tokens := within(shape.tokens, len(x)):
                router.run(shape)
                launch_route(tokens)
                multiply(tokens)

        return DeviceCommand(queue)


def create(target: Target) -> TritonExperts:
    return TritonExperts(target)
