"""The gated norm op in torch."""

import torch
from torch import Tensor

from ....ports import Command, Norm, Runtime, StepShape
from ....ports.ops.gates import check_gated_norm
from ..command import HostCommand, leading, rms_norm


class ReferenceGatedNorm:
    def bind(
        self, x: Tensor, gate: Tensor, norm: Norm, size: int, out: Tensor, *, gate_first: bool
    ) -> Command:
        check_gated_norm(x, gate, norm, size, out)
        each = Norm(norm.weight.view(-1, size), norm.eps)

        def run(shape: StepShape) -> None:
            y, z = (leading(t, shape.tokens).float().unflatten(1, (-1, size)) for t in (x, gate))
            z = torch.nn.functional.silu(z)
            y = rms_norm(y * z, each) if gate_first else rms_norm(y, each) * z
            leading(out, shape.tokens).copy_(y.flatten(1))

        return HostCommand(run)


def create(runtime: Runtime) -> ReferenceGatedNorm:
    return ReferenceGatedNorm()
