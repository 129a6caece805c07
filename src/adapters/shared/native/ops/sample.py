"""The sampling op."""

import attrs
from torch import Tensor

from .....ports import (
    Command,
    SampleResults,
    SampleSettings,
)
from ..commands import Context, NativeOp


class NativeSample(NativeOp):
    def bind(
        self, logits: Tensor, settings: SampleSettings, results: SampleResults, *, vocabulary: int
    ) -> Command:
        return self._command(
            self.executor.sample(logits, _tensors(settings), _tensors(results), vocabulary)
        )


def _tensors(group: SampleSettings | SampleResults) -> dict[str, Tensor]:
    return attrs.asdict(group, recurse=False)


def create(context: Context) -> NativeSample:
    return NativeSample(context)
