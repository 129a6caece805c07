"""A mixture of experts, routed in torch. Each expert runs on the adapter's own linear ops."""

import math
from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from ....domain.dtypes import DType
from ....domain.errors import HexinferError
from ....domain.model.experts import ClampedGate, ExpertsSpec
from ....ports import Runtime
from ....ports.ops.checks import FOREIGN_WEIGHT
from ....ports.ops.experts import Expert, PackedExperts, Router, router_norm
from ....ports.ops.latent_checks import check_experts, checked_experts
from ....ports.ops.linear import GEGLU, GatedLinearOp, Norm, PackedWeight
from ....ports.program import Command, StepShape
from ....ports.tensors import dtype_name
from ..command import HostCommand, leading, rms_norm


@attrs.frozen(eq=False)
class _Packed(PackedExperts):
    router: Router
    experts: tuple[tuple[PackedWeight, PackedWeight], ...]

    @property
    def nbytes(self) -> int:
        held = (*self.router.tensors(), *(w for pair in self.experts for w in pair))
        return sum(each.nbytes for each in held if each is not None)


@attrs.frozen(eq=False)
class ReferenceExperts:
    _runtime: Runtime
    _buffers: dict[tuple[object, ...], list[Tensor]] = attrs.field(factory=dict, init=False)

    def pack(
        self,
        spec: ExpertsSpec,
        router: Router,
        experts: Iterable[Expert],
        *,
        quantize: bool = False,
    ) -> PackedWeight:
        linear, gated = self._runtime.linear, self._gated(spec)

        def layers(expert: Expert) -> tuple[PackedWeight, PackedWeight]:
            *wide, down = expert.weights(quantize=quantize)
            first = linear.pack(wide) if spec.clamp or spec.relu2 else gated.pack(*wide)
            return first, linear.pack([down])

        def own(tensor: Tensor) -> Tensor:
            return self._runtime.device.zeros(tensor.shape, DType.FLOAT32).copy_(tensor)

        packed = tuple(map(layers, checked_experts(spec, router, experts)))
        others = (None if each is None else own(each) for each in router.tensors()[1:])
        return _Packed(spec, Router(own(router.weight), *others), packed)

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        if not isinstance(weight, _Packed):
            raise HexinferError(FOREIGN_WEIGHT)
        spec = weight.spec
        check_experts(x, spec, out, norm)
        given, inner, result, *unfused = self._shared_buffers(x, spec)
        linear, routing = self._runtime.linear, router_norm(weight.router.gains, norm)

        def gating(gate_up: PackedWeight) -> list[Command]:
            if spec.relu2:
                return [linear.bind(given, gate_up, inner), _bind_relu2(inner)]
            if spec.clamp is None:
                return [self._gated(spec).bind(given, gate_up, inner)]
            (both,) = unfused
            return [linear.bind(given, gate_up, both), _bind_clamped(both, spec.clamp, inner)]

        commands = [
            (*gating(gate_up), linear.bind(inner, down, result)) for gate_up, down in weight.experts
        ]

        def run(shape: StepShape) -> None:
            tokens = leading(x, shape.tokens).float()
            normed = rms_norm(tokens, norm)
            total = leading(out, shape.tokens).to(torch.float32, copy=True)
            routed = normed if routing is norm else rms_norm(tokens, routing)
            chosen, shares = _route(routed, weight.router, spec)
            for expert in sorted(set(chosen.unique().tolist()).intersection(spec.held)):
                rows, ranks = (chosen == expert).nonzero(as_tuple=True)
                given[: len(rows)] = normed[rows]
                for command in commands[expert - spec.before]:
                    command.run(StepShape(len(rows)))
                total.index_add_(0, rows, result[: len(rows)] * shares[rows, ranks, None])
            out[: shape.tokens] = total

        return HostCommand(run)

    def _gated(self, spec: ExpertsSpec) -> GatedLinearOp:
        return self._runtime[GEGLU] if spec.gelu else self._runtime.gated_linear

    def _shared_buffers(self, x: Tensor, spec: ExpertsSpec) -> list[Tensor]:
        """Commands run one at a time, so all layers of one shape use the same."""
        rows, dtype = len(x), DType(dtype_name(x))
        widths = (spec.width, spec.inner, spec.width, *([2 * spec.inner] if spec.clamp else []))
        key = (rows, widths, dtype)
        if key not in self._buffers:
            self._buffers[key] = [
                self._runtime.device.zeros((rows, width), dtype) for width in widths
            ]
        return self._buffers[key]


def _bind_clamped(gate_and_up: Tensor, clamp: ClampedGate, out: Tensor) -> Command:
    def run(shape: StepShape) -> None:
        gate, up = gate_and_up[: shape.tokens].float().chunk(2, 1)
        gate, up = gate.clamp(max=clamp.limit), up.clamp(-clamp.limit, clamp.limit)
        out[: shape.tokens] = gate * (clamp.alpha * gate).sigmoid() * (up + 1)

    return HostCommand(run)


def _bind_relu2(x: Tensor) -> Command:
    def run(shape: StepShape) -> None:
        x[: shape.tokens].relu_().square_()

    return HostCommand(run)


def _route(x: Tensor, router: Router, spec: ExpertsSpec) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights."""
    logits = torch.nn.functional.linear(x, router.weight, router.logit_bias)
    scores = logits.sigmoid() if spec.sigmoid else logits.softmax(1)
    ranks = scores if router.bias is None else scores + router.bias
    grouped = ranks.unflatten(1, (spec.groups, spec.group_size))
    kept = grouped.topk(spec.group_leaders).values.sum(2).topk(spec.chosen_groups).indices
    allowed = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, kept, True)
    chosen = grouped.where(allowed[..., None], -math.inf).flatten(1).topk(spec.chosen).indices
    shares = scores.gather(1, chosen)
    if spec.normalized:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    if router.scales is not None:
        shares = shares * router.scales[chosen]
    return chosen, shares * spec.scale


def create(runtime: Runtime) -> ReferenceExperts:
    return ReferenceExperts(runtime)
