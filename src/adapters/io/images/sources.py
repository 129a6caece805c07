"""Where an image's bytes may come from.

A string may be a stranger's, so it reaches only the hosts and the folder that the options allow.
A `Path` cannot come in JSON, and is read wherever it is.
"""

import base64
import binascii
import contextlib
import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import attrs

from ....domain.checks import brief
from ....domain.errors import HexinferError, RequestError
from ....domain.planning.options import EngineOptions
from ....ports.images import ImageFile


@attrs.frozen
class ImageOpener:
    _options: EngineOptions

    def __attrs_post_init__(self) -> None:
        if (folder := self._folder()) and not folder.is_dir():
            raise HexinferError(
                f"--allowed-local-media-path must be a folder, and {folder} is not."
            )

    def __call__(self, given: object) -> ImageFile:
        from .decoding import DecodedImage, EncodedImage

        if isinstance(given, str):
            given = self._named(given.strip())
        if isinstance(given, os.PathLike):
            given = self._read(Path(given).expanduser())
        if not isinstance(given, bytes | bytearray):
            return DecodedImage(given, self._options.max_image_pixels)
        self._check_bytes(len(given))
        return EncodedImage(bytes(given), self._options.max_image_pixels)

    def _named(self, url: str) -> bytes | Path:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            return self._inline(url)
        if scheme in ("http", "https"):
            from .fetching import fetch

            return fetch(url, self._options.allowed_media_domains, self._check_bytes)
        return self._allowed_file(url, is_url=scheme == "file")

    def _inline(self, url: str) -> bytes:
        header, _, text = url.partition(",")
        # Lines may be wrapped, and the alphabet the one for URLs.
        self._check_bytes((len(text) - sum(map(text.count, "\r\n="))) * 3 // 4)
        if header.lower().endswith(";base64"):
            with contextlib.suppress(binascii.Error, ValueError):
                return base64.urlsafe_b64decode(f"{unquote(text)}==")
        raise RequestError("A data: URL must be data:image/png;base64, and then valid base64.")

    def _allowed_file(self, name: str, *, is_url: bool) -> Path:
        if re.match(r"[A-Za-z\d+/=\r\n]{256}", name):
            raise RequestError(
                "The image looks like bare base64. Put data:image/png;base64, first."
            )
        if not is_url and re.match(r"[A-Za-z][\w+.-]*://|$", name):
            raise RequestError(
                f"An image's URL starts with data:, https: or file:, not {brief(name)}."
            )
        if (folder := self._folder()) is None:
            raise RequestError(
                f"No file may be read, and the image is {brief(name)}. Send a data: URL, run with "
                "--allowed-local-media-path, or in Python give a pathlib.Path."
            )
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            host, path = urlsplit(name)[1:3] if is_url else ("", name)
            found = (folder / (unquote(path) if is_url else path)).resolve()
            if host in ("", "localhost") and found.is_relative_to(folder) and found.is_file():
                return found
        # One answer, so that it does not tell which files exist elsewhere.
        raise RequestError(f"{brief(name)} is not a file under --allowed-local-media-path.")

    def _folder(self) -> Path | None:
        name = self._options.allowed_local_media_path
        return Path(name).expanduser().resolve() if name else None

    def _read(self, path: Path) -> bytes:
        try:
            with path.open("rb") as file:
                return file.read(self._options.max_image_bytes + 1)
        except OSError as error:
            raise RequestError(f"Cannot read the image {path}: {error.strerror}.") from None

    def _check_bytes(self, count: int) -> None:
        if count > (most := self._options.max_image_bytes):
            raise RequestError(
                f"The image is over {most} bytes. Send a smaller one, or raise --max-image-bytes."
            )
