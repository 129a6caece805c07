"""The GELU product op in torch."""

import torch
from torch import Tensor

from ....ports import Command, Runtime, StepShape, check_gelu_product
from ..command import HostCommand, leading


class ReferenceGeluProduct:
    def bind(self, gate: Tensor, x: Tensor, out: Tensor) -> Command:
        check_gelu_product(gate, x, out)

        def run(shape: StepShape) -> None:
            rows = shape.tokens
            active = torch.nn.functional.gelu(leading(gate, rows).float(), approximate="tanh")
            leading(out, rows).copy_(active * leading(x, rows))

        return HostCommand(run)


def create(runtime: Runtime) -> ReferenceGeluProduct:
    return ReferenceGeluProduct()
