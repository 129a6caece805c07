"""Launches a scheduled step, and collects its tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import attrs

from ...domain.scheduling.scheduler import Chunk
from ...ports import NO_TOKEN, Program, StepShape
from ..requests.completion import Completion
from .bound_model import BoundModel
from .sampler import Sampled, SampleRow

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen
class LaunchedStep:
    results: list[Callable[[], list[Sampled]]]
    sample_rows: dict[Completion, int] | None
    """Where each new token will be on the device. None if the next step must wait for the host."""


class Runner:
    def __init__(self, bound: BoundModel, step: Program, head: Program, send_lora: Program) -> None:
        """`step` runs `bound.step_commands`, and `head` runs `bound.head_commands`."""
        self._inputs, self._sampler = bound.inputs, bound.sampler
        self._asynchronous = bound.device.asynchronous
        self._graph_rows = bound.graph_rows
        self._step = step
        self._head = head
        self._loras, self._send_lora = bound.loras, send_lora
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
        """`before` is a step not yet collected. With `wait`, no step will run ahead of this one."""
        sampler = self._sampler
        in_flight = (before and before.sample_rows) or {}
        rows = _sample_rows(chunks)
        if self._graph_rows and len(chunks) < len(rows) <= self._graph_rows:
            chunks = _as_decodes(chunks)
        if self._loras:
            self._loras.write(chunks, self._send_lora)
        tokens = self._inputs.write(chunks, in_flight, sampler.results.tokens)
        results: list[Callable[[], list[Sampled]]] = []
        for group in sampler.slices(rows):
            sampler.write(group)
            shape = StepShape(tokens, len(chunks), len(group))
            (self._head if results else self._step).run(shape)
            results.append(sampler.read(group))
            if self._recorded is not None:
                self._recorded.append(sampler.logits[: len(group)].to("cpu", copy=True))
        ahead = self._asynchronous and len(results) == 1 and not wait
        if ahead and not any(row.completion.needs_host for row in rows):
            return LaunchedStep(results, {row.completion: index for index, row in enumerate(rows)})
        return LaunchedStep(results, None)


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
        if samples:
            for back, draft_token in enumerate((NO_TOKEN, *draft), -len(draft)):
                row = first_row - 1 + back
                rows.append(
                    SampleRow(completion, row, end + back, params.logprobs, draft_token=draft_token)
                )
    return rows
