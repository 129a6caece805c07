"""Launches a scheduled step, and collects its tokens."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import attrs

from ...domain.scheduling.scheduler import Chunk
from ...ports import NO_TOKEN, Program, StepShape
from ..requests.completion import Completion
from .bound_model import BoundModel
from .programs import Programs
from .sampler import Sampled, SampleRow

if TYPE_CHECKING:
    from torch import Tensor


@attrs.define
class LaunchedStep:
    shape: StepShape
    groups: Sequence[Sequence[SampleRow]]
    """The rows to sample, as many at a time as the head takes."""
    sample_rows: dict[Completion, int] | None
    """Where each new token will be on the device. None if the next step must wait for the host."""
    results: list[Callable[[], list[Sampled]]] = attrs.Factory(list)
    taken_back: Collection[Completion] = ()
    """Their masks came too late, so their results do not count."""


class Runner:
    def __init__(self, bound: BoundModel, programs: Programs) -> None:
        self._inputs, self._sampler = bound.inputs, bound.sampler
        self._asynchronous = bound.device.asynchronous
        self._graph_rows = bound.graph_rows
        self._programs, self._loras = programs, bound.loras
        self._recorded: list[Tensor] | None = None

    @contextmanager
    def recording(self) -> Iterator[list["Tensor"]]:
        """Meanwhile the logits of every sampled row are copied to the host."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def launch(
        self,
        chunks: Sequence[Chunk[Completion]],
        before: LaunchedStep | None,
        *,
        wait: bool = False,
    ) -> LaunchedStep:
        """Runs the model, up to the logits.

        `before` is a step not yet collected. With `wait`, no step will run ahead of this one.
        """
        rows, shape = self._write(chunks, (before and before.sample_rows) or {})
        groups = list(self._sampler.slices(rows))
        self._run(self._programs.step, shape, groups[0])
        if wait or len(groups) > 1 or not self._asynchronous:
            return LaunchedStep(shape, groups, None)
        return LaunchedStep(shape, groups, {row.completion: at for at, row in enumerate(rows)})

    def sample(self, step: LaunchedStep) -> None:
        """Call it once the step before is collected."""
        for group in step.groups:
            if step.results:
                self._run(self._programs.head, step.shape, group)
            step.results.append(self._sample(group, self._recorded))

    def _write(
        self, chunks: Sequence[Chunk[Completion]], in_flight: Mapping[Completion, int]
    ) -> tuple[list[SampleRow], StepShape]:
        rows = _sample_rows(chunks)
        if self._graph_rows and len(chunks) < len(rows) <= self._graph_rows:
            chunks = _as_decodes(chunks)
        if self._loras:
            self._loras.write(chunks, self._programs.send_lora)
        tokens = self._inputs.write(chunks, in_flight, self._sampler.results.tokens)
        return rows, StepShape(tokens, len(chunks))

    def _run(self, program: Program, shape: StepShape, rows: Sequence[SampleRow]) -> None:
        self._sampler.select(rows)
        program.run(StepShape(shape.tokens, shape.sequences, len(rows)))

    def _sample(
        self, rows: Sequence[SampleRow], recorded: list["Tensor"] | None
    ) -> Callable[[], list[Sampled]]:
        result = self._sampler.sample(rows)
        if recorded is not None:
            recorded.append(self._sampler.logits[: len(rows)].to("cpu", copy=True))
        return result


def _as_decodes(chunks: Sequence[Chunk[Completion]]) -> Sequence[Chunk[Completion]]:
    """Each draft token as a sequence of its own on the same blocks, so that a graph can run it."""
    if not all(c.samples and c.end - c.start == 1 + len(c.draft) for c in chunks):
        return chunks
    singles = []
    for completion, start, _, _, draft in chunks:
        singles.append(Chunk(completion, start, start + 1, True))
        singles += [
            Chunk(completion, at, at + 1, True, (g,)) for at, g in enumerate(draft, start + 1)
        ]
    return singles


def _sample_rows(chunks: Sequence[Chunk[Completion]]) -> list[SampleRow]:
    rows, first_row = [], 0
    for completion, start, end, samples, draft in chunks:
        params = completion.params
        if completion.reusable is not None:
            last = min(end, completion.prompt_length - 1)
            rows += [
                SampleRow(
                    completion,
                    first_row + at - start,
                    at + 1,
                    params.prompt_logprobs,
                    completion.tokens[at + 1],
                )
                for at in range(max(start, completion.reusable), last)
            ]
            scored = max(completion.reusable, last)
            completion.reusable = None if scored == completion.prompt_length - 1 else scored
        first_row += end - start
        if samples and not draft:
            rows.append(SampleRow(completion, first_row - 1, end, params.logprobs))
        elif samples:
            for back, draft_token in enumerate((NO_TOKEN, *draft), -len(draft)):
                row = first_row - 1 + back
                rows.append(
                    SampleRow(completion, row, end + back, params.logprobs, draft_token=draft_token)
                )
    return rows
