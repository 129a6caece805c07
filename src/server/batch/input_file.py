"""A batch's input, a line at a time."""

import hashlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...domain import HexinferError
from ...domain.checks import brief
from ..schema import JsonObject

URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/score",
    "/score",
    "/v1/rerank",
    "/rerank",
)
CustomId = str | int
_DOCUMENT = re.compile(r"[\[{]$|\[\s*{")


class LineError(HexinferError):
    """One line is at fault, and the others go on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Line(NamedTuple):
    number: int
    text: str
    """Only its start, if it is `too_long`."""
    too_long: bool

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="surrogatepass")).hexdigest()[:24]

    def fields(self) -> JsonObject:
        if self.too_long:
            raise LineError("line_too_long", "It is too long. Raise --max-body-bytes.")
        try:
            self.text.encode()
            fields = json.loads(self.text)
        except UnicodeError:
            raise LineError("invalid_json", "It is not UTF-8. Save the file as UTF-8.") from None
        except json.JSONDecodeError as error:
            fault = f"It is not valid JSON ({error.msg}: column {error.colno})."
            raise LineError("invalid_json", f"{fault} Write one request on each line.") from None
        except (ValueError, RecursionError):
            raise LineError("invalid_json", "It nests too deep, or has a huge number.") from None
        if not isinstance(fields, dict):
            raise LineError("invalid_json", "It must be an object with custom_id, url and body.")
        return fields


class InputFile:
    """Each iteration starts again, and skips the blank lines."""

    def __init__(self, path: Path, longest_line: int) -> None:
        if path.exists() and not path.is_file():
            raise HexinferError(f"{path} is not a regular file. Save the requests to one.")
        self.path, self._limit = path, longest_line
        stored = path.open("rb")
        encoding = json.detect_encoding(stored.peek(4)[:4])
        self._file = io.TextIOWrapper(stored, encoding, errors="surrogateescape")

    def __iter__(self) -> Iterator[Line]:
        self._file.seek(0)
        for number, text in enumerate(iter(self._read, ""), 1):
            rest, too_long = text, self._is_cut(text)
            while self._is_cut(rest):
                rest = self._read()
            # Files that were joined have a BOM at the start of each.
            if (text := text.lstrip("\ufeff").strip()) or too_long:
                yield Line(number, text, too_long)

    def check(self) -> None:
        """Refuses a file in which no line could be a request, before a model loads for it."""
        first = next(iter(self), None)
        if first is None:
            raise HexinferError(f"{self.path} is empty. Write one request on each line.")
        if _DOCUMENT.match(first.text):
            each = ".[]" if first.text.startswith("[") else "."
            raise HexinferError(
                f"{self.path} is a JSON list or indented JSON. Write one request on each line, "
                f"as jq -c '{each}' does."
            )

    def close(self) -> None:
        self._file.close()

    def _read(self) -> str:
        try:
            return self._file.readline(self._limit + 1)
        except UnicodeError as error:
            raise HexinferError(f"Cannot read {self.path}: {error}. Save it as UTF-8.") from None

    def _is_cut(self, text: str) -> bool:
        return len(text) > self._limit and not text.endswith("\n")


def read_custom_id(fields: JsonObject) -> CustomId:
    given = fields.get("custom_id")
    if isinstance(given, CustomId) and not isinstance(given, bool) and given != "":
        return given
    raise LineError("invalid_custom_id", f"It needs a custom_id, a string, and has {brief(given)}.")


def read_request(fields: JsonObject) -> tuple[str, bytes]:
    """Its URL and its body."""
    method, url, body = fields.get("method", "POST"), fields.get("url"), fields.get("body")
    if not isinstance(method, str) or method.upper() != "POST":
        raise LineError("invalid_method", f"method must be POST, not {brief(method)}.")
    if not isinstance(url, str) or url not in URLS:
        raise LineError("invalid_url", f"url must be one of {', '.join(URLS)}, not {brief(url)}.")
    if not isinstance(body, dict):
        raise LineError("invalid_body", f"body must be a JSON object, not {brief(body)}.")
    whole = {name: each for name, each in body.items() if name not in ("stream", "stream_options")}
    text = json.dumps(whole, ensure_ascii=False, separators=(",", ":"))
    return url, text.encode(errors="surrogatepass")
