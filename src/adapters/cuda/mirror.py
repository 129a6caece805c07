"""A mirror whose small transfers are kernels that read and write pinned memory."""

import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from ...ports import HostArray
from ..shared.torch_device import PinnedMirror
from ..shared.triton.launch import Launch, pieces
from .kernels.copy import SPAN, copy_corner

# Above this the copy engine is the faster.
_MOST_WORDS = 64 << 10
_PAGES = 2

Wait = Callable[[], None]


class MappedMirror(PinnedMirror):
    """The copy engine stalls the queue for 6 to 9 µs, and torch takes the host far longer."""

    def __init__(self, tensor: Tensor, mark: Callable[[], Wait]) -> None:
        super().__init__(tensor, mark)
        words = tensor.view(torch.int32)
        with torch.cuda.device(tensor.device):
            self._up, self._down = (
                Launch(copy_corner, warps=4, matrix=words, stride=words.stride(0), UP=up)
                for up in (True, False)
            )
        # Uploads fill one page after another, each once the device has read what it held.
        self._pages = deque((self._pinned(_MOST_WORDS), mark()) for _ in range(_PAGES))
        self._used = 0

    def upload(self, rows: int | None = None, columns: int | None = None) -> None:
        corner = self.host[:rows, :columns]
        if not 0 < corner.size <= _MOST_WORDS:
            return super().upload(rows, columns)
        staged = self._reserve(corner.size).reshape(corner.shape)
        staged[:] = corner
        return self._copy(self._up, staged)

    def download(self) -> Callable[[], HostArray]:
        if not 0 < self.host.size <= _MOST_WORDS:
            return super().download()
        staged = self._pinned(self.host.size).reshape(self.host.shape)
        self._copy(self._down, staged)
        wait = self._mark()
        # If the result is dropped, torch must not reuse its memory before the kernel has written.
        weakref.finalize(staged, wait).atexit = False

        def result() -> HostArray:
            wait()
            return staged

        return result

    def _reserve(self, words: int) -> HostArray:
        if self._used + words > _MOST_WORDS:
            self._pages.append((self._pages.popleft()[0], self._mark()))
            self._pages[0][1]()
            self._used = 0
        self._used += words
        return self._pages[0][0][self._used - words : self._used]

    def _pinned(self, words: int) -> HostArray:
        return torch.empty(words, dtype=self.tensor.dtype, pin_memory=True).numpy()

    def _copy(self, launch: Launch, staged: HostArray) -> None:
        with torch.cuda.device(self.tensor.device):
            launch(
                pieces(staged.size, SPAN.value), staged.ctypes.data, staged.size, staged.shape[1]
            )
