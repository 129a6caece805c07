"""The gated delta rule in torch."""

from torch import Tensor

from ....domain.model.recurrent import ScanSpec
from ....ports import Command, Runtime
from ....ports.ops.recurrent import L2_EPS, Decay, ScanInputs, check_delta_rule
from ....ports.ops.state import StateBatch
from ..recurrence import bind_recurrence, by_head, step_and_decay


class ReferenceDeltaRule:
    def bind(
        self,
        inputs: ScanInputs,
        beta: Tensor,
        spec: ScanSpec,
        decay: Decay,
        batch: StateBatch,
        out: Tensor,
    ) -> Command:
        check_delta_rule(inputs, beta, spec, decay, batch, out)

        def advance(
            state: Tensor, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor
        ) -> tuple[Tensor, Tensor]:
            q, k = _l2_norm(by_head(q, spec)), _l2_norm(by_head(k, spec))
            state = state.view(spec.heads, spec.key_size, -1) * step_and_decay(dt, decay)[1]
            error = v.view(spec.heads, 1, -1) - (k * state).sum(1, keepdim=True)
            state = state + k * (beta.sigmoid()[:, None, None] * error)
            return (q * state).sum(1) * spec.key_size**-0.5, state

        rows = (inputs.q, inputs.k, inputs.v, inputs.dt, beta)
        return bind_recurrence(advance, rows, spec.state, batch, out)


def _l2_norm(x: Tensor) -> Tensor:
    return x / (x.square().sum(1, keepdim=True) + L2_EPS).sqrt()


def create(runtime: Runtime) -> ReferenceDeltaRule:
    return ReferenceDeltaRule()
