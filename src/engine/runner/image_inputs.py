"""What a step takes from its prompts' images: embeddings, and positions on several axes."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...domain.dtypes import DType
from ...domain.scheduling.scheduler import Chunk, S
from ...models.vision.vision import Floats, Indices
from ...ports import Device
from ..requests.completion import Completion


def image_rows(chunks: Sequence[Chunk[S]]) -> Iterator[tuple[Indices, Floats]]:
    """Rows of the step, and the embeddings for them."""
    row = 0
    for sequence, start, end, *_ in chunks:
        if isinstance(sequence, Completion) and sequence.images and start < sequence.prompt_length:
            for places, rows in zip(sequence.images.places, sequence.image_rows, strict=True):
                first, last = np.searchsorted(places, (start, end))
                if first < last:
                    yield places[first:last] + row - start, rows[first:last]
        row += end - start


class MultiAxisPositions:
    def __init__(self, device: Device, tokens: int) -> None:
        self._mirror = device.mirror(4, tokens, DType.INT32)
        self._mirror.host[3] = np.arange(tokens)
        self._mirror.upload()
        self.positions = self._mirror.tensor[:3]
        self.rope_rows = self._mirror.tensor[3]

    def write(self, chunks: Sequence[Chunk[S]], plain: np.ndarray) -> None:
        """`plain` has each token's place in its sequence."""
        host, row = self._mirror.host[:3], 0
        host[:] = plain
        for sequence, start, end, *_ in chunks:
            images = sequence.images if isinstance(sequence, Completion) else None
            if images and images.positions is not None:
                at = np.arange(start, end)
                known = np.minimum(at, images.positions.shape[1] - 1)
                host[:, row : row + end - start] = images.positions[:, known] + at - known
            row += end - start
        self._mirror.upload(rows=3)
