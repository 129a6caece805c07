"""The sampling op's settings, masks and results, on their way to and from the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...domain.dtypes import DType
from ...domain.requests.outputs import PackedLogprobs, TokenLogprobs
from ...domain.requests.sampling import MAX_LOGPROBS
from ...ports import NO_TOKEN, Device, HostArray, SampleResults, Tokenizer
from ..requests.lookahead import Constraints

_Results = tuple[list[int], Sequence[TokenLogprobs | None]]


class SettingRows:
    """A tuple for each row. They seldom change between steps, and are sent only then."""

    def __init__(self, device: Device, rows: int, fields: int, dtype: DType) -> None:
        self._mirror = device.mirror(fields, rows, dtype)
        self._by_row = self._mirror.host.T
        self._sent: Sequence[tuple[float, ...]] = [()] * rows
        self.tensor = self._mirror.tensor

    def write(self, settings: Sequence[tuple[float, ...]]) -> None:
        if settings == self._sent:
            return
        self._by_row[: len(settings)] = settings
        if len(settings) < len(self._sent):  # a graph also runs the rows that pad it
            self._by_row[len(settings) :] = 0
        self._mirror.upload()
        self._sent = settings


class MaskRows:
    """Each row remembers its mask, and only a change is written."""

    def __init__(self, device: Device, rows: int, width: int) -> None:
        self._mirror, self._width = device.mirror(rows, -(-width // 32), DType.INT32), width
        self._bytes = [row.data.cast("B") for row in self._mirror.host]
        self._held: list[int | None] = [None] * rows
        self._changed = 0
        self.tensor = self._mirror.tensor

    def write(self, index: int, constraints: Constraints) -> bool:
        """Returns whether there is a mask. Rows go in rising order."""
        row, mask = self._bytes[index], None
        packed = constraints.packed_mask()
        if packed is None:
            mask = constraints.mask()
            if mask is None or mask == self._held[index]:
                return mask is not None
            packed = mask.to_bytes(-(-mask.bit_length() // 8), "little")
        # A tokenizer's size, a model's and its draft's may all differ.
        if (size := len(packed)) >= len(row):
            row[:] = packed[: len(row)]
        else:
            row[:size], row[size:] = packed, bytes(len(row) - size)
        self._held[index], self._changed = mask, index + 1
        return True

    def upload(self) -> None:
        if self._changed:
            self._mirror.upload(rows=self._changed)
            self._changed = 0


class ResultRows:
    def __init__(self, device: Device, rows: int, tokenizer: Tokenizer | None) -> None:
        import torch

        self._spell = functools.cache(functools.partial(_spell, tokenizer))
        self._tokens = device.mirror(1, rows, DType.INT32)
        # One transfer brings back all that log-probabilities need.
        self._scores = device.mirror(2, (1 + MAX_LOGPROBS) * rows, DType.INT32)
        integers, floats = self._scores.tensor[0], self._scores.tensor[1].view(torch.float32)
        self._split = split = MAX_LOGPROBS * rows
        self.tensors = SampleResults(
            tokens=self._tokens.tensor[0],
            ranks=integers[split:],
            logprobs=floats[split:],
            top_tokens=integers[:split].view(rows, -1),
            top_logprobs=floats[:split].view(rows, -1),
        )

    def download(self, listed: Sequence[int]) -> Callable[[], _Results]:
        """Queues the copy. `listed` has each row's number of likeliest tokens, or -1."""
        chosen = self._tokens.download()
        scores = self._scores.download() if max(listed, default=-1) >= 0 else None

        def wait() -> _Results:
            tokens = chosen()[0, : len(listed)].tolist()
            return tokens, self._read(scores(), tokens, listed) if scores else [None] * len(tokens)

        return wait

    def _read(
        self, scores: HostArray, tokens: Sequence[int], listed: Sequence[int]
    ) -> list[TokenLogprobs | None]:
        def by_row(values: HostArray, own: ArrayLike) -> Any:
            top = values[: self._split].reshape(-1, MAX_LOGPROBS)[:rows, :most]
            return np.column_stack((own, top)).tolist()

        rows, most, spell = len(tokens), max(listed), self._spell
        floats, own = scores[1].view(np.float32), slice(self._split, self._split + rows)
        found: list[TokenLogprobs | None] = []
        # As lists, all at once: slicing an array for each row would take longer than the step.
        for count, rank, ids, values in zip(
            listed,
            scores[0, own].tolist(),
            by_row(scores[0], tokens),
            by_row(floats, floats[own]),
            strict=True,
        ):
            if count < 0 or ids[0] == NO_TOKEN:
                found.append(None)
                continue
            if count < most:
                del ids[count + 1 :], values[count + 1 :]
            found.append(PackedLogprobs(rank, tuple(ids), tuple(values), tuple(map(spell, ids))))
        return found


def _spell(tokenizer: Tokenizer | None, token: int) -> str:
    if tokenizer is None:
        return ""
    # Some decoders drop a leading space, so decode the token after a copy of itself.
    once, twice = tokenizer.decode([token]), tokenizer.decode([token, token])
    return twice[len(once) :] if twice == f"{once} {once}" else once
