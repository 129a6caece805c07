"""Loading a head, which may use its target's embedding table and output head."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ...domain.model.spec import LinearSpec
from ...domain.planning.draft import DraftSpec
from ...domain.planning.plan import Plan
from ...ports import PackedWeight, Runtime
from ..loading.tensors import TensorReader
from ..loading.weights import WeightLoader

if TYPE_CHECKING:
    from torch import Tensor


class HeadLoader(WeightLoader):
    def __init__(
        self,
        tensors: TensorReader,
        runtime: Runtime,
        plan: Plan,
        spec: DraftSpec,
        targets: Callable[[], tuple[Tensor | PackedWeight, PackedWeight]],
    ) -> None:
        """`targets` gives the target's table and head, whole."""
        super().__init__(tensors, runtime, plan)
        self._spec, self._targets = spec, targets

    def _embedding_and_head(self, embedding: str) -> tuple[Tensor | PackedWeight, PackedWeight]:
        model, spec = self.plan.model, self._spec
        table = LinearSpec(embedding, model.vocab_size, model.hidden_size)
        return (
            self.table(table) if spec.own_embedding else self._targets()[0],
            self.linear(model.head) if spec.own_head else self._targets()[1],
        )
