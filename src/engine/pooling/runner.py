"""One step: whole sequences, packed end to end with no padding, to a row for each."""

from collections.abc import Sequence

import numpy as np

from ...domain.dtypes import DType
from ...domain.planning.plan import Plan
from ...models.graph.encoder import Encoder
from ...models.graph.nodes.encoder import POOLED_COUNTS, POOLED_FIRSTS, POSITIONS, STARTS
from ...models.pooling.architecture import TOKEN_TYPES, TOKENS
from ...ports import Runtime, StepShape
from .reader import PoolingSequence
from .results import Floats

_INPUTS = (TOKENS, TOKEN_TYPES, POSITIONS, STARTS, POOLED_FIRSTS, POOLED_COUNTS)


class PoolingRunner:
    def __init__(self, encoder: Encoder, runtime: Runtime, plan: Plan) -> None:
        assert plan.model.pooling
        device, rows = runtime.device, plan.limits.tokens
        self._padding_id = plan.model.pooling.padding_id
        self._inputs = device.mirror(len(_INPUTS), rows + 1, DType.INT32)
        given = dict(zip(_INPUTS, self._inputs.tensor, strict=True))
        body, pooled, self._result = encoder.bind(runtime, plan, rows, given)
        self._body, self._pooled = device.compile(body), device.compile(pooled)
        self.width: int = self._result.shape[1]

    def run(self, sequences: Sequence[PoolingSequence]) -> Floats:
        """The rows are valid until the next step."""
        tokens, types, positions, starts, firsts, counts = self._inputs.host
        end = 0
        for index, (ids, second, pooled) in enumerate(sequences):
            start, end = end, end + len(ids)
            tokens[start:end], starts[index + 1] = ids, end
            types[start : start + second], types[start + second : end] = 0, 1
            firsts[index], counts[index] = start + pooled.start, len(pooled)
            if self._padding_id is None:
                positions[start:end] = np.arange(len(ids))
            else:
                counted = tokens[start:end] != self._padding_id
                positions[start:end] = counted.cumsum() * counted + self._padding_id
        self._inputs.upload(columns=end + 1)
        self._body.run(StepShape(end, len(sequences)))
        self._pooled.run(StepShape(len(sequences)))
        rows: Floats = self._result[: len(sequences)].cpu().float().numpy()
        return rows
