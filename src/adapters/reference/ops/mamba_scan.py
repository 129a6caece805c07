"""Mamba-2's scan in torch."""

from torch import Tensor

from ....domain.model.recurrent import ScanSpec
from ....ports import Command, Runtime
from ....ports.ops.recurrent import Decay, ScanInputs, check_mamba_scan
from ....ports.ops.state import StateBatch
from ..recurrence import bind_recurrence, by_head, step_and_decay


class ReferenceMambaScan:
    def bind(
        self,
        inputs: ScanInputs,
        skip: Tensor,
        spec: ScanSpec,
        decay: Decay,
        batch: StateBatch,
        out: Tensor,
    ) -> Command:
        check_mamba_scan(inputs, skip, spec, decay, batch, out)

        def advance(
            state: Tensor, q: Tensor, k: Tensor, v: Tensor, dt: Tensor
        ) -> tuple[Tensor, Tensor]:
            (step, kept), v = step_and_decay(dt, decay), v.view(spec.heads, 1, -1)
            state = kept * state.view(spec.heads, spec.key_size, -1) + by_head(k, spec) * (step * v)
            return (by_head(q, spec) * state).sum(1) + skip[:, None] * v[:, 0], state

        rows = (inputs.q, inputs.k, inputs.v, inputs.dt)
        return bind_recurrence(advance, rows, spec.state, batch, out)


def create(runtime: Runtime) -> ReferenceMambaScan:
    return ReferenceMambaScan()
