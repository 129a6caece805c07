"""The experts op: the router's matmul, and then csrc/cpu/ops/experts.cpp."""

from collections.abc import Iterable

import attrs
from torch import Tensor

from .....domain.errors import HexinferError
from .....domain.model.experts import ExpertsSpec
from .....ports import Command, Expert, Norm, PackedWeight, Router, Weight
from .....ports.ops.checks import FOREIGN_WEIGHT
from .....ports.ops.experts import PackedExperts, router_norm
from .....ports.ops.latent_checks import check_experts, checked_experts
from ..commands import Context, NativeOp
from ..packing import Packed


@attrs.frozen(eq=False)
class _Packed(PackedExperts):
    router: Packed
    bias: Tensor | None
    gains: Tensor | None
    scales: Tensor | None
    experts: tuple[tuple[Packed, Packed], ...]

    @property
    def nbytes(self) -> int:
        router = (self.router, self.bias, self.gains, self.scales)
        held = (*router, *(each for pair in self.experts for each in pair))
        return sum(each.nbytes for each in held if each is not None)


class NativeExperts(NativeOp):
    def pack(
        self,
        spec: ExpertsSpec,
        router: Router,
        experts: Iterable[Expert],
        *,
        quantize: bool = False,
    ) -> PackedWeight:
        # A library would have to be called for each expert in turn.
        pack = self.packer.pack_panels
        layers = (
            each.weights(quantize=quantize) for each in checked_experts(spec, router, experts)
        )
        gated = not (spec.clamp or spec.relu2)
        packed = tuple(
            (pack(wide, gated=gated), pack((down,), gated=False)) for *wide, down in layers
        )
        bias, gains, scales = (
            None if each is None else each.clone()
            for each in (router.bias, router.gains, router.scales)
        )
        logits = pack([Weight(values=router.weight, bias=router.logit_bias)], gated=False)
        return _Packed(spec, logits, bias, gains, scales, packed)

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        if not isinstance(weight, _Packed):
            raise HexinferError(FOREIGN_WEIGHT)
        spec, router, run = weight.spec, self._ours(weight.router, gated=False), self.executor
        check_experts(x, spec, out, norm)
        logits = self._scratch(len(x), spec.count)
        layers = [(*gate_up.layers, *down.layers) for gate_up, down in weight.experts]
        programs = [
            run.linear(router.layers, None, x, logits, router_norm(weight.gains, norm), None, None),
            run.experts(spec, layers, weight.bias, weight.scales, x, logits, out, norm),
        ]
        return self._command(run.join(programs))


def create(context: Context) -> NativeExperts:
    return NativeExperts(context)
