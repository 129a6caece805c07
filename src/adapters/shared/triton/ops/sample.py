"""The sampling op."""

from collections import namedtuple
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from .....ports import Command, SampleResults, SampleSettings, StepShape, check_sample
from ..arguments import matrix
from ..kernels.sample import sample
from ..launch import DeviceCommand, Launch, pieces, power_of_two, within
from ..target import Target

_WIDEST_SPAN = 8192
# Triton takes tuples, so the port's two groups of tensors become tuples with the same names.
_Settings = namedtuple("_Settings", attrs.fields_dict(SampleSettings))  # type: ignore[misc]
_Results = namedtuple("_Results", attrs.fields_dict(SampleResults))  # type: ignore[misc]


class _Surveys(NamedTuple):
    """What each program found in its part of a row, and how many of a row's have finished."""

    raw_tops: Tensor
    tops: Tensor
    tokens: Tensor
    finished: Tensor


@attrs.frozen
class TritonSample:
    _target: Target

    def bind(
        self, logits: Tensor, settings: SampleSettings, results: SampleResults, *, vocabulary: int
    ) -> Command:
        check_sample(logits, settings, results, vocabulary)
        rows, width = logits.shape
        span = min(power_of_two(width), _WIDEST_SPAN)
        spans, scratch = pieces(width, span), self._target.scratch
        places, processors = power_of_two(spans), self._target.tuning.processors
        surveys = _Surveys(
            raw_tops=scratch("highest logits", (rows * places,), torch.float32),
            tops=scratch("highest allowed logits", (rows * places,), torch.float32),
            tokens=scratch("likeliest tokens", (rows * places,), torch.int32),
            finished=scratch("finished surveys", (rows,), torch.int32),
        )
        launch = Launch(
            sample,
            warps=self._target.tuning.row_warps(span),
            logits=matrix(logits),
            copies=matrix(scratch("edited logits", (rows, width), torch.float32)),
            surveys=surveys,
            settings=_Settings(*_arguments(settings)),
            results=_Results(*_arguments(results)),
            edits=len(settings.edit_tokens),
            most_listed=min(results.top_tokens.shape[1], vocabulary),
            WIDTH=width,
            SIZE=vocabulary,
            SPAN=span,
            SPANS=places,
        )

        def queue(shape: StepShape) -> None:
            if within(shape.samples, rows):
                parts = max(1, min(spans, processors // shape.samples))
                launch(shape.samples * parts, parts)

        return DeviceCommand(queue)


def _arguments(group: SampleSettings | SampleResults) -> list[object]:
    return [t if t.dim() == 1 else matrix(t) for t in attrs.astuple(group, recurse=False)]


def create(target: Target) -> TritonSample:
    return TritonSample(target)
