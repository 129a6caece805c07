"""Encoding images between the engine's steps, and keeping their embeddings."""

import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import attrs
import numpy as np

from ...domain.cache.keys import CacheKey
from ...domain.dtypes import DType
from ...models.vision.encoder import VisionEncoder
from ...models.vision.vision import Floats
from ..requests.completion import Completion
from .prompt import Image

_Key = tuple[CacheKey | None, bytes]
# The encoder has as long as the step before it took, within these bounds.
_SHORTEST_TURN, _LONGEST_TURN = 0.02, 0.5
# The images that are decoded ahead of the encoder, its own included.
_AHEAD = 3


@attrs.frozen(eq=False)
class _Holder:
    """A request with images. It keeps their embeddings to its end, as it may be preempted."""

    completions: Sequence[Completion]
    keys: Sequence[_Key]
    images: Mapping[_Key, Image]

    @property
    def finished(self) -> bool:
        return all(completion.finished for completion in self.completions)


class _Job:
    """One image. A worker thread decodes it, and has each tile ready in turn."""

    def __init__(self, image: Image, encoder: VisionEncoder) -> None:
        self.rows: Floats = np.empty((image.tokens, encoder.vision.text_width), np.float32)
        self._image, self._encoder = image, encoder
        # It ends with the job. One that was kept would be missing after a fork.
        self._worker = ThreadPoolExecutor(1, "hexinfer-image")
        self._tiles = self._decode()
        self.tile = self._worker.submit(next, self._tiles)
        self.work = self._encode()
        """Each item is a short while's work, or False if the next tile is not ready."""

    def cancel(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _decode(self) -> Iterator[Mapping[str, Floats]]:
        yield from self._encoder.inputs(self._image.file.decode())

    def _encode(self) -> Iterator[bool]:
        start = 0
        for grid in self._image.grids:
            while not self.tile.done():
                yield False
            inputs, end = self.tile.result(), start + grid.tokens
            if end < len(self.rows):
                self.tile = self._worker.submit(next, self._tiles)
            else:
                self._worker.shutdown(wait=False)
            yield from (True for _ in self._encoder.encode(inputs, self.rows[start:end]))
            start = end


class ImageEncoding:
    """A request's sequences are paused until its images are in the encoder cache.

    Requests get room in the cache in their order, and then take turns, an image at a time.
    """

    def __init__(self, encoder: VisionEncoder, capacity: int) -> None:
        self.encoded = 0
        """Images, from the start."""
        self._encoder = encoder
        self._capacity = capacity // (encoder.vision.text_width * DType.FLOAT32.size)
        self._cache: OrderedDict[_Key, Floats] = OrderedDict()
        self._without_room: deque[_Holder] = deque()
        self._encoding: deque[_Holder] = deque()
        self._holders: list[_Holder] = []
        self._held: Counter[_Key] = Counter()
        self._tokens: dict[_Key, int] = {}
        """Of all that is held or cached."""
        self._jobs: dict[_Key, _Job] = {}
        self._paused_at: float | None = None

    def add(self, completions: Sequence[Completion]) -> None:
        first = completions[0]
        if first.images is None:
            return
        # A salt or an owner seals the first key. Speed must not tell what another client has sent.
        seal = first.keys[0] if isinstance(first.keys[0], bytes) else None
        keys: list[_Key] = [(seal, image.file.digest) for image in first.images.images]
        for completion in completions:
            completion.paused = True
        images = dict(zip(keys, first.images.images, strict=True))
        self._without_room.append(_Holder(completions, keys, images))

    def advance(self, *, idle: bool) -> bool:
        """Encodes for one turn, and says if there was work. If `idle`, it may wait for a tile."""
        began = time.monotonic()
        turn = min(max(began - (self._paused_at or began), _SHORTEST_TURN), _LONGEST_TURN)
        self._release()
        self._admit()
        worked = bool(self._jobs)
        while self._jobs and (left := began + turn - time.monotonic()) > 0:
            key, job = next(iter(self._jobs.items()))
            ready = next(job.work, None)
            if ready is None:
                self._cache[key] = self._jobs.pop(key).rows
                self.encoded += 1
                self._admit()
            elif not (ready or (idle and wait([job.tile], left).done)):
                break
        self._paused_at = time.monotonic() if self._jobs else None
        return worked

    def reset(self) -> None:
        """Call it once every request has been dropped."""
        self._without_room.clear()
        self._release()

    def _release(self) -> None:
        for holder in [holder for holder in self._holders if holder.finished]:
            self._holders.remove(holder)
            self._held -= Counter(holder.images.keys())
            for key in (key for key in holder.images if key not in self._held):
                if key in self._cache:
                    self._cache.move_to_end(key)
                    continue
                del self._tokens[key]
                if job := self._jobs.pop(key, None):
                    job.cancel()

    def _admit(self) -> None:
        while self._without_room:
            holder = self._without_room[0]
            if not (holder.finished or self._hold(holder)):
                break
            self._without_room.popleft()
        self._encoding = deque(holder for holder in self._encoding if self._waits(holder))
        for holder in list(self._encoding):
            if len(self._jobs) == _AHEAD:
                break
            missing = next(key for key in holder.images if key not in self._cache)
            if missing not in self._jobs:
                self._jobs[missing] = _Job(holder.images[missing], self._encoder)
                self._encoding.remove(holder)
                self._encoding.append(holder)

    def _hold(self, holder: _Holder) -> bool:
        """Makes room by evicting what was used longest ago, unless that would not be enough."""
        wanted = {key: image.tokens for key, image in holder.images.items()}
        held = {key: self._tokens[key] for key in self._held} | wanted
        if sum(held.values()) > self._capacity:
            return False
        self._tokens |= wanted
        excess = sum(self._tokens.values()) - self._capacity
        for key in [key for key in self._cache if key not in held] if excess > 0 else ():
            if excess > 0:
                del self._cache[key]
                excess -= self._tokens.pop(key)
        self._held.update(wanted.keys())
        self._holders.append(holder)
        self._encoding.append(holder)
        return True

    def _waits(self, holder: _Holder) -> bool:
        """If all its images are there, its sequences go on."""
        if holder.finished:
            return False
        if not all(key in self._cache for key in holder.images):
            return True
        for completion in holder.completions:
            completion.image_rows = [self._cache[key] for key in holder.keys]
            completion.paused = False
        return False
