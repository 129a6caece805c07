"""Decoding with Pillow, to upright RGB."""

import contextlib
import hashlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ....domain.checks import brief
from ....domain.errors import RequestError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


class EncodedImage:
    """Only its header is read until it is decoded."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        if not data:
            raise RequestError("The image is empty: it has 0 bytes. Check how it was read.")
        self._data = data
        with _explaining():
            _check_size(self._open().size, max_pixels)
        self.digest = hashlib.sha256(b"file" + data).digest()

    def decode(self) -> Image.Image:
        with _explaining():
            return _upright_rgb(self._open())

    def _open(self) -> Image.Image:
        return Image.open(io.BytesIO(self._data), formats=_FORMATS)


class DecodedImage:
    """A copy of a Pillow image or of an array, so that the caller may change its own."""

    def __init__(self, given: object, max_pixels: int) -> None:
        image = given if isinstance(given, Image.Image) else _from_array(given)
        _check_size(image.size, max_pixels)
        with _explaining():
            self._image = _upright_rgb(image.copy())
        self.digest = hashlib.sha256(
            f"{self._image.size}".encode() + self._image.tobytes()
        ).digest()

    def decode(self) -> Image.Image:
        return self._image


def _from_array(given: object) -> Image.Image:
    array = np.asarray(given) if hasattr(given, "__array__") else np.empty(0)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    channels = array.shape[2:]
    if array.dtype != np.uint8 or array.ndim < 2 or channels not in ((), (1,), (3,), (4,)):
        what = f"{array.dtype} of shape {array.shape}" if array.size else brief(given)
        raise RequestError(
            "An image is a URL, a pathlib.Path, a file's bytes, a Pillow image or a uint8 array of "
            f"pixels, not {what}."
        )
    return Image.fromarray(array[..., 0] if channels == (1,) else array)


def _upright_rgb(image: Image.Image) -> Image.Image:
    """An animation gives its first frame, and what is transparent becomes white."""
    image.load()
    with contextlib.suppress(Exception):  # viewers too show a picture whose EXIF is damaged
        ImageOps.exif_transpose(image, in_place=True)
    # Pillow would clip 16 bits to 255. They may have been widened to 32.
    if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _check_size(size: tuple[int, int], most: int) -> None:
    if not 0 < size[0] * size[1] <= most:
        raise RequestError(
            f"The image is {size[0]} x {size[1]}, and may have 1 to {most} pixels. Resize it, or "
            "raise --max-image-pixels."
        )


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError("The image is not PNG, JPEG, WebP or GIF. Convert it.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(
            "The image has too many pixels for Pillow, whatever --max-image-pixels is. Resize it."
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise RequestError(f"The image is damaged: {error}. Save it again.") from None
