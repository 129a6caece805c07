"""The scale op in torch."""

from torch import Tensor

from ....ports import Command, Runtime, Scaling, StepShape, check_scale
from ..command import HostCommand, indices, leading, softcap


class ReferenceScale:
    def bind(
        self,
        x: Tensor,
        scaling: Scaling,
        out: Tensor,
        *,
        residual: Tensor | None = None,
        logits: bool = False,
    ) -> Command:
        check_scale(x, scaling, out, residual)

        def run(shape: StepShape) -> None:
            rows = shape.samples if logits else shape.tokens
            y = leading(x, rows).float() * scaling.factor
            if scaling.by_position:
                factors, positions = scaling.by_position
                y *= factors[indices("A position", leading(positions, rows), len(factors)), None]
            y = softcap(y, scaling.softcap)
            leading(out, rows).copy_(y if residual is None else y + leading(residual, rows))

        return HostCommand(run)


def create(runtime: Runtime) -> ReferenceScale:
    return ReferenceScale()
