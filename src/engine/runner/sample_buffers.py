"""The sampling op's settings, masks and results, on their way to and from the device.

Each buffer skips what it has sent already. It forgets that while it writes, as Ctrl-C may cut in.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...domain.dtypes import DType
from ...domain.requests.outputs import PackedLogprobs, TokenLogprobs
from ...domain.requests.sampling import MAX_LOGPROBS
from ...ports import NO_TOKEN, Device, HostArray, SampleResults, Tokenizer
from ..requests.detokenizer import token_text
from ..requests.logit_edits import LogitEdits
from ..requests.lookahead import Constraints

_Results = tuple[list[int], Sequence[TokenLogprobs | None]]
_NO_EDITS: tuple[Mapping[int, int], bytes] = ({}, b"")


class SettingRows:
    """A tuple for each row. They seldom change between steps, and are sent only then."""

    def __init__(self, device: Device, rows: int, fields: int, dtype: DType) -> None:
        self._mirror = device.mirror(fields, rows, dtype)
        self._by_row = self._mirror.host.T
        self._sent: Sequence[tuple[float, ...]] | None = None
        self.tensor = self._mirror.tensor

    def write(self, settings: Sequence[tuple[float, ...]]) -> None:
        if settings == self._sent:
            return
        sent, self._sent = self._sent, None
        self._by_row[: len(settings)] = settings
        if sent is None or len(settings) < len(sent):  # a graph also runs the rows that pad it
            self._by_row[len(settings) :] = 0
        self._mirror.upload()
        self._sent = settings


class EditLists:
    """The rows' edits end to end. They are sent in one transfer, and only if they have changed."""

    def __init__(self, device: Device, rows: int, capacity: int) -> None:
        import torch

        # The first columns have each row's start and count.
        self._mirror, self._rows = device.mirror(3, rows + capacity, DType.INT32), rows
        self.starts, self.counts, _ = self._mirror.tensor[:, :rows]
        self.tokens, *values = self._mirror.tensor[:, rows:]
        self.penalties, self.biases = (each.view(torch.float32) for each in values)
        self._sent: tuple[Mapping[int, int], bytes] | None = _NO_EDITS

    def write(self, edits: Mapping[int, LogitEdits]) -> None:
        """By row, for those that have any."""
        if not edits and self._sent == _NO_EDITS:
            return
        lists = edits.values()
        parts = [each.tokens for each in lists], [each.penalties for each in lists]
        packed = b"".join(itertools.chain(*parts, [each.biases for each in lists]))
        sizes = dict(zip(edits, map(len, parts[0]), strict=True))
        if (sizes, packed) == self._sent:
            return
        self._sent = None
        host, words = self._mirror.host, np.frombuffer(packed, np.int32).reshape(3, -1)
        starts, counts, _ = host[:, : self._rows]
        counts[:] = 0
        counts[list(sizes)] = list(sizes.values())
        starts[1:] = counts[:-1].cumsum()
        end = self._rows + words.shape[1]
        host[:, self._rows : end] = words
        self._mirror.upload(columns=end)
        self._sent = (sizes, packed)


class MaskRows:
    """Each row remembers its mask, and only a change is written."""

    def __init__(self, device: Device, rows: int, width: int) -> None:
        self._mirror, self._width = device.mirror(rows, -(-width // 32), DType.INT32), width
        self._bytes = [row.data.cast("B") for row in self._mirror.host]
        self._held: list[int | None] = [None] * rows
        self._changed = 0
        self.tensor = self._mirror.tensor

    def write(self, index: int, constraints: Constraints) -> bool:
        """Returns whether there is a mask."""
        row, mask = self._bytes[index], None
        packed = constraints.packed_mask()
        if packed is None:
            mask = constraints.mask()
            if mask is None or mask == self._held[index]:
                return mask is not None
            packed = mask.to_bytes(-(-mask.bit_length() // 8), "little")
        self._held[index], self._changed = None, max(self._changed, index + 1)
        # A tokenizer's size, a model's and its draft's may all differ.
        if (size := len(packed)) >= len(row):
            row[:] = packed[: len(row)]
        else:
            row[:size], row[size:] = packed, bytes(len(row) - size)
        self._held[index] = mask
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
