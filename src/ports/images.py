"""Ports for images: the files that a prompt brings, and a model's settings for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol, Self, runtime_checkable

Size = tuple[int, int]
"""Width, then height."""


class Pixels(Protocol):
    """An upright RGB image, as Pillow has it. numpy reads it as uint8 [height, width, 3]."""

    @property
    def size(self) -> Size: ...

    def resize(self, size: Size, resample: int, /) -> Self: ...

    def crop(self, box: tuple[int, int, int, int], /) -> Self: ...


class ImageFile(Protocol):
    """An image within the limits on bytes and pixels, and not yet decoded."""

    @property
    def digest(self) -> bytes:
        """Equal digests mean equal pixels."""

    def decode(self) -> Pixels:
        """Raises `RequestError` if it is damaged."""


OpenImage = Callable[[object], ImageFile]
"""Takes whatever a prompt may give as an image, or raises `RequestError`."""


@runtime_checkable
class ImageModelSource(Protocol):
    """What a `ModelSource` adds if its model may take images."""

    def image_processor(self) -> Mapping[str, object] | None:
        """As in `preprocessor_config.json`. With None, the model reads only text."""
