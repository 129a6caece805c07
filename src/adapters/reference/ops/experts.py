"""A mixture of experts, routed in torch. Each expert runs on the adapter's own linear ops."""

import math
from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from ....domain.dtypes import DType
from ....domain.errors import HexinferError
from ....domain.model.experts import ExpertsSpec
from ....ports import Runtime
from ....ports.ops.checks import FOREIGN_WEIGHT
from ....ports.ops.experts import Expert, Router
from ....ports.ops.latent_checks import check_experts, checked_experts
from ....ports.ops.linear import Norm, PackedWeight, Weight
from ....ports.program import Command, StepShape
from ....ports.tensors import dtype_name
from ..command import HostCommand, leading, rms_norm


@attrs.frozen(eq=False)
class _Packed:
    spec: ExpertsSpec
    router: Router
    experts: tuple[tuple[PackedWeight, PackedWeight], ...]

    @property
    def inputs(self) -> int:
        return self.spec.width

    @property
    def outputs(self) -> int:
        return self.spec.width

    @property
    def nbytes(self) -> int:
        held = (self.router.weight, self.router.bias, *(w for pair in self.experts for w in pair))
        return sum(each.nbytes for each in held if each is not None)


@attrs.frozen(eq=False)
class ReferenceExperts:
    _runtime: Runtime
    _buffers: dict[tuple[int, int, int, DType], list[Tensor]] = attrs.field(
        factory=dict, init=False
    )

    def pack(
        self,
        spec: ExpertsSpec,
        router: Router,
        experts: Iterable[Expert],
        *,
        quantize: bool = False,
    ) -> PackedWeight:
        def layer(given: Tensor | Weight) -> Weight:
            return given if isinstance(given, Weight) else Weight(values=given, quantize=quantize)

        def own(tensor: Tensor) -> Tensor:
            return self._runtime.device.zeros(tensor.shape, DType.FLOAT32).copy_(tensor)

        packed = tuple(
            (
                self._runtime.gated_linear.pack(layer(e.gate), layer(e.up)),
                self._runtime.linear.pack([layer(e.down)]),
            )
            for e in checked_experts(spec, router, experts)
        )
        bias = None if router.bias is None else own(router.bias)
        return _Packed(spec, Router(own(router.weight), bias), packed)

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        if not isinstance(weight, _Packed):
            raise HexinferError(FOREIGN_WEIGHT)
        spec = weight.spec
        check_experts(x, spec, out, norm)
        given, inner, result = self._shared_buffers(x, spec)
        commands = [
            (
                self._runtime.gated_linear.bind(given, gate_up, inner),
                self._runtime.linear.bind(inner, down, result),
            )
            for gate_up, down in weight.experts
        ]

        def run(shape: StepShape) -> None:
            normed = rms_norm(leading(x, shape.tokens).float(), norm)
            total = leading(out, shape.tokens).to(torch.float32, copy=True)
            chosen, shares = _route(normed, weight.router, spec)
            for expert in chosen.unique().tolist():
                rows, ranks = (chosen == expert).nonzero(as_tuple=True)
                given[: len(rows)] = normed[rows]
                for command in commands[expert]:
                    command.run(StepShape(len(rows)))
                total.index_add_(0, rows, result[: len(rows)] * shares[rows, ranks, None])
            out[: shape.tokens] = total

        return HostCommand(run)

    def _shared_buffers(self, x: Tensor, spec: ExpertsSpec) -> list[Tensor]:
        """Commands run one at a time, so all layers of one shape use the same."""
        rows, dtype = len(x), DType(dtype_name(x))
        key = (rows, spec.width, spec.inner, dtype)
        if key not in self._buffers:
            widths = (spec.width, spec.inner, spec.width)
            self._buffers[key] = [
                self._runtime.device.zeros((rows, width), dtype) for width in widths
            ]
        return self._buffers[key]


def _route(x: Tensor, router: Router, spec: ExpertsSpec) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights."""
    logits = x @ router.weight.T
    scores = logits.sigmoid() if spec.sigmoid else logits.softmax(1)
    ranks = scores if router.bias is None else scores + router.bias
    grouped = ranks.unflatten(1, (spec.groups, spec.group_size))
    kept = grouped.topk(spec.group_leaders).values.sum(2).topk(spec.chosen_groups).indices
    allowed = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, kept, True)
    chosen = grouped.where(allowed[..., None], -math.inf).flatten(1).topk(spec.chosen).indices
    shares = scores.gather(1, chosen)
    if spec.normalized:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return chosen, shares * spec.scale


def create(runtime: Runtime) -> ReferenceExperts:
    return ReferenceExperts(runtime)
