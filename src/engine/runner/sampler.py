"""The rows that the output head takes, and the sampling op on its fixed buffers."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...domain.dtypes import DType
from ...domain.planning.plan import Plan
from ...domain.requests.outputs import TokenLogprobs
from ...ports import NO_TOKEN, Device, Runtime, SampleSettings, StepShape, Tokenizer
from ..requests.completion import Completion
from ..requests.lookahead import Constraints
from .programs import EagerProgram
from .sample_buffers import EditLists, MaskRows, ResultRows, SettingRows

# Below this, dividing by the temperature overflows float32, and the choice is all but greedy.
_COLDEST = 1e-6
# No vocabulary is so large that its likeliest token has less than this share.
_NARROWEST = 1e-9
_GREEDY = (0.0, 1.0, 0.0, 0.0)


class SampleRow(NamedTuple):
    """A row of the step that needs logits, to sample from or to score a prompt's `target`."""

    completion: Completion
    row: int
    position: int
    logprobs: int | None
    target: int = NO_TOKEN
    draft_token: int = NO_TOKEN
    """The draft token that it follows. Its result counts only if that was right."""

    @property
    def constraints(self) -> Constraints:
        if self.draft_token == NO_TOKEN:
            return self.completion
        return self.completion.constraints_at(self.position)


Sampled = tuple[SampleRow, int, TokenLogprobs | None]


class Sampler:
    """It runs after the model's program, and outside its graphs.

    So the model can start while the host has yet to see the tokens that penalties and masks need.
    """

    def __init__(
        self, runtime: Runtime, plan: Plan, tokenizer: Tokenizer | None, own_device: Device
    ) -> None:
        """What is uploaded to `own_device` is not sent to the other ranks."""
        self._capacity = rows = plan.limits.samples
        self._width = width = plan.model.vocab_size
        self._vocabulary = min(width, tokenizer.vocabulary) if tokenizer else width
        self._selected = SettingRows(runtime.device, rows, 1, DType.INT32)
        self._floats = SettingRows(own_device, rows, len(_GREEDY), DType.FLOAT32)
        self._integers = SettingRows(own_device, rows, 4, DType.INT32)
        self._edits = EditLists(own_device, rows, width)
        self._masks = MaskRows(own_device, rows, width)
        self._results = ResultRows(runtime.device, rows, tokenizer)

        self.logits = runtime.device.zeros((rows, width), DType.FLOAT32)
        [self.rows], self.results = self._selected.tensor, self._results.tensors
        temperature, top_p, min_p, draws = self._floats.tensor
        top_k, logprobs, target, masked = self._integers.tensor
        settings = SampleSettings(
            temperature=temperature,
            top_p=top_p,
            min_p=min_p,
            uniform=draws,
            top_k=top_k,
            logprobs=logprobs,
            target=target,
            masked=masked,
            edit_starts=self._edits.starts,
            edit_counts=self._edits.counts,
            edit_tokens=self._edits.tokens,
            edit_penalties=self._edits.penalties,
            edit_biases=self._edits.biases,
            masks=self._masks.tensor,
        )
        command = runtime.sample.bind(
            self.logits, settings, self.results, vocabulary=self._vocabulary
        )
        # As a program, it finds its device from any thread.
        self._program = runtime.device.compile([EagerProgram([command])])

    def slices(self, rows: Sequence[SampleRow]) -> Iterator[list[SampleRow]]:
        """Groups of rows that fit the buffers. There is always one, perhaps empty."""
        group: list[SampleRow] = []
        total, width = 0, self._width
        for row in rows:
            # A token in flight may add one.
            edits = len(row.constraints.edits.tokens) + 1 if row.target == NO_TOKEN else 0
            if group and (len(group) == self._capacity or total + edits > width):
                yield group
                group, total = [], 0
            group.append(row)
            total += edits
        yield group

    def select(self, rows: Sequence[SampleRow]) -> None:
        """Tells the head which rows of the step to make logits of."""
        if rows:
            self._selected.write([(row.row,) for row in rows])

    def sample(self, rows: Sequence[SampleRow]) -> Callable[[], list[Sampled]]:
        """Queues the op on those logits. Calling the result waits for it."""
        listed = self._write(rows) if rows else []
        self._program.run(StepShape(*[len(rows)] * 3))
        wait = self._results.download(listed)
        return lambda: list(zip(rows, *wait(), strict=True))

    def _write(self, rows: Sequence[SampleRow]) -> list[int]:
        """Returns how many of the likeliest tokens each row lists."""
        floats, integers, edited, vocabulary = [], [], {}, self._vocabulary
        for index, row in enumerate(rows):
            completion, _, position, logprobs, target, draft_token = row
            params, masked = completion.params, False
            if target == NO_TOKEN:
                constraints = completion if draft_token == NO_TOKEN else row.constraints
                if (edits := constraints.edits).tokens:
                    if edits.bans and position - completion.prompt_length >= params.min_tokens:
                        edits.allow_eos()
                    edited[index] = edits
                if completion.masked and not completion.paused:
                    masked = self._masks.write(index, constraints)
            if params.temperature < _COLDEST or params.top_p < _NARROWEST:
                floats.append(_GREEDY)
            else:
                draw = completion.draws[position]
                floats.append((params.temperature, params.top_p, params.min_p, draw))
            top_k = params.top_k if 0 < params.top_k < vocabulary else 0
            listed = -1 if logprobs is None else min(logprobs, vocabulary)
            integers.append((top_k, listed, target, masked))
        self._floats.write(floats)
        self._integers.write(integers)
        self._masks.upload()
        self._edits.write(edited)
        return [each[1] for each in integers]
