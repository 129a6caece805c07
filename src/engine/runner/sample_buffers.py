"""The sampling op's settings, masks and results, on their way to and from the device."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from ...domain.dtypes import DType
from ...domain.requests.outputs import PackedLogprobs, TokenLogprobs
from ...domain.requests.sampling import MAX_LOGPROBS
from ...ports import NO_TOKEN, Device, HostArray, SampleResults, Tokenizer
from ..requests.detokenizer import token_text
from ..requests.logit_edits import LogitEdits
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


class EditLists:
    """The rows' edits end to end. They are sent in one transfer, and only if they have changed."""

    def __init__(self, device: Device, capacity: int) -> None:
        import torch

        self._mirror, self._sent = device.mirror(3, capacity, DType.INT32), b""
        self.tokens = self._mirror.tensor[0]
        self.penalties, self.biases = self._mirror.tensor[1:].view(torch.float32)

    def write(self, edits: Sequence[LogitEdits]) -> None:
        lists = [each.tokens for each in edits], [each.penalties for each in edits]
        packed = b"".join(itertools.chain(*lists, [each.biases for each in edits]))
        if packed != self._sent:
            words, self._sent = np.frombuffer(packed, np.int32).reshape(3, -1), packed
            self._mirror.host[:, : words.shape[1]] = words
            self._mirror.upload(columns=words.shape[1])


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

        self._spell = token_text(tokenizer) or functools.cache(functools.partial(_spell, tokenizer))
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
        rows, most = len(tokens), max(listed)
        top = scores[:, : self._split].reshape(2, -1, MAX_LOGPROBS)[:, :rows, :most]
        ranks, logprobs = scores[:, self._split : self._split + rows]
        words = np.empty((rows, 3 + 2 * most), np.int32)
        words[:, 0], words[:, 1], words[:, 2] = ranks, tokens, logprobs
        words[:, 3::2], words[:, 4::2] = top
        packed, spell = words.tobytes(), self._spell
        return [
            PackedLogprobs(packed[start : start + 12 + 8 * count], spell)
            if count >= 0 and token != NO_TOKEN
            else None
            for start, count, token in zip(itertools.count(0, words.strides[0]), listed, tokens)
        ]


def _spell(tokenizer: Tokenizer | None, token: int) -> str:
    if tokenizer is None:
        return ""
    # Some decoders drop a leading space, so decode the token after a copy of itself.
    once, twice = tokenizer.decode([token]), tokenizer.decode([token, token])
    return twice[len(once) :] if twice == f"{once} {once}" else once
