"""The fixed buffers of the output head and the sampling op."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...domain.dtypes import DType
from ...domain.planning.plan import Plan
from ...domain.requests.outputs import Logprob, TokenLogprobs
from ...domain.requests.sampling import MAX_LOGPROBS, uniform
from ...ports import NO_TOKEN, Device, SampleResults, SampleSettings, Tokenizer
from ..requests.completion import Completion
from ..requests.lookahead import Constraints

# Below this, dividing by the temperature overflows float32, and the choice is all but greedy.
_COLDEST = 1e-6
# No vocabulary is so large that its likeliest token has less than this share.
_NARROWEST = 1e-9
_GREEDY = (0.0, 1.0, 0.0, 0.0)
_IDLE = (0, 0, -1, NO_TOKEN, False, 0, 0)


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

    @property
    def edits(self) -> int:
        return len(self.constraints.edits.tokens) if self.target == NO_TOKEN else 0


class Sampled(NamedTuple):
    source: SampleRow
    token: int
    logprobs: TokenLogprobs | None


class _Settings:
    """A tuple for each row. They seldom change between steps, and are sent only then."""

    def __init__(self, device: Device, rows: int, dtype: DType, idle: tuple[float, ...]) -> None:
        self._mirror, self._idle = device.mirror(len(idle), rows, dtype), idle
        self._sent: Sequence[tuple[float, ...]] = [()] * rows
        self.tensor = self._mirror.tensor

    def write(self, settings: Sequence[tuple[float, ...]]) -> None:
        if settings == self._sent:
            return
        # A graph also samples the rows that pad it, so they must not keep costly settings.
        padded = [*settings, *[self._idle] * (len(self._sent) - len(settings))]
        self._mirror.host.T[: len(padded)] = padded
        self._mirror.upload()
        self._sent = settings


class Sampler:
    def __init__(self, device: Device, plan: Plan, tokenizer: Tokenizer | None) -> None:
        self._capacity = rows = plan.limits.samples
        self._width = width = plan.model.vocab_size
        self.vocabulary = min(width, tokenizer.vocabulary) if tokenizer else width
        self._spell = functools.cache(functools.partial(_spell, tokenizer))
        self._floats = _Settings(device, rows, DType.FLOAT32, _GREEDY)
        self._integers = _Settings(device, rows, DType.INT32, _IDLE)
        self._edit_tokens = device.mirror(1, width, DType.INT32)
        self._edit_values = device.mirror(2, width, DType.FLOAT32)
        self._masks = device.mirror(rows, -(-width // 32), DType.INT32)
        self._chosen = device.mirror(2, rows, DType.INT32)
        self._logprobs = device.mirror(1, rows, DType.FLOAT32)
        self._top_tokens = device.mirror(rows, MAX_LOGPROBS, DType.INT32)
        self._top_logprobs = device.mirror(rows, MAX_LOGPROBS, DType.FLOAT32)

        self.logits = device.zeros((rows, width), DType.FLOAT32)
        temperature, top_p, min_p, draws = self._floats.tensor
        self.rows, top_k, logprobs, target, masked, starts, counts = self._integers.tensor
        self.settings = SampleSettings(
            temperature=temperature,
            top_p=top_p,
            min_p=min_p,
            uniform=draws,
            top_k=top_k,
            logprobs=logprobs,
            target=target,
            masked=masked,
            edit_starts=starts,
            edit_counts=counts,
            edit_tokens=self._edit_tokens.tensor[0],
            edit_penalties=self._edit_values.tensor[0],
            edit_biases=self._edit_values.tensor[1],
            masks=self._masks.tensor,
        )
        self.results = SampleResults(
            tokens=self._chosen.tensor[0],
            ranks=self._chosen.tensor[1],
            logprobs=self._logprobs.tensor[0],
            top_tokens=self._top_tokens.tensor,
            top_logprobs=self._top_logprobs.tensor,
        )

    def slices(self, rows: Sequence[SampleRow]) -> Iterator[list[SampleRow]]:
        """Groups of rows that fit the buffers. There is always one, perhaps empty."""
        group: list[SampleRow] = []
        edits = 0
        for row in rows:
            if len(group) == self._capacity or edits + row.edits > self._width:
                yield group
                group, edits = [], 0
            group.append(row)
            edits += row.edits
        yield group

    def write(self, rows: Sequence[SampleRow]) -> None:
        if not rows:
            return
        floats, integers, edits, mask_rows = [], [], 0, 0
        for index, row in enumerate(rows):
            completion, params, count = row.completion, row.completion.params, row.edits
            if count:
                self._write_edits(row, edits)
            if params.temperature < _COLDEST or params.top_p < _NARROWEST:
                floats.append(_GREEDY)
            else:
                draw = uniform(completion.seed, completion.index, row.position)
                floats.append((params.temperature, params.top_p, params.min_p, draw))
            top_k = params.top_k if 0 < params.top_k < self.vocabulary else 0
            logprobs = -1 if row.logprobs is None else min(row.logprobs, self.vocabulary)
            masked = row.target == NO_TOKEN and self._write_mask(row.constraints.mask(), index)
            mask_rows = index + 1 if masked else mask_rows
            integers.append((row.row, top_k, logprobs, row.target, masked, edits, count))
            edits += count
        self._floats.write(floats)
        self._integers.write(integers)
        if edits:
            self._edit_tokens.upload(columns=edits)
            self._edit_values.upload(columns=edits)
        if mask_rows:
            self._masks.upload(rows=mask_rows)

    def read(self, rows: Sequence[SampleRow]) -> Callable[[], list[Sampled]]:
        """Queues the copy of these rows' results. Calling what it returns waits for them."""
        chosen = self._chosen.download()
        listed = max((row.logprobs for row in rows if row.logprobs is not None), default=None)
        mirrors = () if listed is None else (self._logprobs, self._top_tokens, self._top_logprobs)
        scores = [mirror.download() for mirror in mirrors]

        def wait() -> list[Sampled]:
            tokens, ranks = chosen()[:, : len(rows)].tolist()
            if not scores:
                return [Sampled(row, token, None) for row, token in zip(rows, tokens, strict=True)]
            own, *top = (score() for score in scores)
            # As lists, all at once: slicing an array for each row would take longer than the step.
            ids, values = (each[: len(rows), :listed].tolist() for each in top)
            found = zip(rows, tokens, ranks, own[0].tolist(), ids, values, strict=False)
            return list(itertools.starmap(self._scored, found))

        return wait

    def _write_edits(self, row: SampleRow, start: int) -> None:
        completion, edits = row.completion, row.constraints.edits
        if row.position - completion.prompt_length >= completion.params.min_tokens:
            edits.allow_eos()
        place = slice(start, start + len(edits.tokens))
        self._edit_tokens.host[0, place] = edits.tokens
        self._edit_values.host[0, place] = edits.penalties
        self._edit_values.host[1, place] = edits.biases

    def _write_mask(self, mask: int | None, index: int) -> bool:
        if mask is None:
            return False
        words = self._masks.host[index]
        if mask.bit_length() > self._width:  # a draft's table may be shorter than its target's
            mask &= (1 << self._width) - 1
        words[:] = memoryview(mask.to_bytes(words.nbytes, "little")).cast("i")
        return True

    def _scored(
        self,
        row: SampleRow,
        token: int,
        rank: int,
        logprob: float,
        ids: list[int],
        values: list[float],
    ) -> Sampled:
        if row.logprobs is None or token == NO_TOKEN:
            return Sampled(row, token, None)
        spell = self._spell
        scores = {token: Logprob(logprob, rank, spell(token))}
        for place, other in enumerate(ids[: min(row.logprobs, self.vocabulary)]):
            if other != token:
                scores[other] = Logprob(values[place], place + 1, spell(other))
        return Sampled(row, token, scores)


def _spell(tokenizer: Tokenizer | None, token: int) -> str:
    if tokenizer is None:
        return ""
    # Some decoders drop a leading space, so decode the token after a copy of itself.
    once, twice = tokenizer.decode([token]), tokenizer.decode([token, token])
    return twice[len(once) :] if twice == f"{once} {once}" else once
