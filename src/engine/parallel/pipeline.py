"""A step's way round the ring of stages, and the runner that keeps several on their way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...domain.scheduling.scheduler import Chunk
from ...ports import StepShape
from ...ports.collective import Ranks
from ..requests.completion import Completion
from ..runner.bound_model import BoundModel
from ..runner.model_runner import LaunchedStep, Runner
from ..runner.programs import EagerProgram, Programs
from ..runner.sampler import Sampled

if TYPE_CHECKING:
    from torch import Tensor


class Handoff:
    """Activations go through the hosts, so they are no part of a device's graphs."""

    def __init__(self, ranks: Ranks, bound: BoundModel) -> None:
        self.send = _Send(ranks, bound.outgoing)
        self.receive = _Receive(ranks, bound.incoming)

    def around(self, programs: Programs, stage: int) -> Programs:
        """The first stage takes a step back only when rank 0 is ready for its tokens."""
        before = [self.receive] if stage else []
        step = EagerProgram([*before, programs.step, self.send])
        return programs._replace(step=step, take_back=self.receive)


class _Send:
    def __init__(self, ranks: Ranks, values: Sequence[Tensor]) -> None:
        self.count, self._ranks, self._values = 0, ranks, values

    def run(self, shape: StepShape) -> None:
        import torch

        rows = torch.cat([value[: shape.tokens] for value in self._values], 1)
        self._ranks.pass_on(rows.cpu().view(torch.uint8).numpy().tobytes())
        self.count += 1


class _Receive:
    def __init__(self, ranks: Ranks, values: Sequence[Tensor]) -> None:
        self.count, self._ranks, self._values = 0, ranks, values

    def run(self, shape: StepShape) -> None:
        import torch

        widths = [value.shape[1] for value in self._values]
        data = torch.frombuffer(bytearray(self._ranks.take()), dtype=self._values[0].dtype)
        for value, part in zip(
            self._values, data.view(-1, sum(widths)).split(widths, 1), strict=True
        ):
            value[: len(part)].copy_(part)
        self.count += 1


class PipelineRunner(Runner):
    """Launching runs the first stage's layers, and collecting runs the head and the sampler."""

    def __init__(self, bound: BoundModel, programs: Programs, handoff: Handoff) -> None:
        super().__init__(bound, programs)
        self._handoff = handoff

    def launch(
        self,
        chunks: Sequence[Chunk[Completion]],
        before: LaunchedStep | None,
        *,
        wait: bool = False,
    ) -> LaunchedStep:
        programs, handoff, recorded = self._programs, self._handoff, self._recorded
        rows, shape = self._write(chunks, {})
        programs.step.run(shape)
        number = handoff.send.count

        def finish() -> list[Sampled]:
            while handoff.receive.count < number:  # earlier ones may have been dropped
                programs.take_back.run(shape)
            sampled = []
            for group in self._sampler.slices(rows) if rows else ():
                self._run(programs.head, shape, group)
                sampled += self._sample(group, recorded)()
            return sampled

        return LaunchedStep(shape, (), None if wait else {}, [finish])
