"""A batch's output. It is the only record of progress, so a kill cannot leave two that differ.

Each result names the line that it answers, by number and digest, and is appended in one piece.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...domain import HexinferError
from ..schema import JsonObject
from .input_file import CustomId, Line, LineError

VERSION = 1
_OPENING = b'{"id":"batch_req_'


class Source(NamedTuple):
    """What a result in the file was made from."""

    line: int
    digest: str
    model: str
    failed: bool


class OutputFile:
    """It is only read until `repair` is called."""

    def __init__(self, path: Path, model: str) -> None:
        if path.exists() and not path.is_file():
            raise HexinferError(f"{path} is not a regular file. Name one for the results.")
        self.path, self.model = path, model
        self._file = path.open("a+b")
        self._whole_bytes, self._lacks_newline = 0, False
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise HexinferError(f"Another run is writing {path}. Let it end first.") from None
        except OSError:
            pass  # some network file systems have no locks

    def sources(self) -> Iterator[Source]:
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            if _is_torn(text):
                return
            if text.strip():
                yield self._source(text, number)
            self._whole_bytes += len(text)
            self._lacks_newline = not text.endswith(b"\n")

    def repair(self) -> None:
        """Drops a result that a kill cut short. Call it once `sources` has been read."""
        if self._whole_bytes < os.fstat(self._file.fileno()).st_size:
            self._file.truncate(self._whole_bytes)
        if self._lacks_newline:
            self._file.write(b"\n")

    def append(
        self,
        line: Line,
        custom_id: CustomId | None,
        response: JsonObject | None,
        error: LineError | None,
    ) -> None:
        digest, number = line.digest, line.number
        fault = error and {"code": error.code, "message": f"Line {number}: {error}", "line": number}
        result = {
            "id": f"batch_req_{number}_{digest[:12]}",
            "custom_id": custom_id,
            "response": response,
            "error": fault,
            "source": {"version": VERSION, "line": number, "digest": digest, "model": self.model},
        }
        self._file.write(json.dumps(result, separators=(",", ":")).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def refusal(self, cause: str) -> HexinferError:
        return HexinferError(f"{self.path} {cause}, and is left as it is. Name another with -o.")

    def _source(self, text: bytes, number: int) -> Source:
        match _parsed(text):
            case {"source": {"version": version}} if version != VERSION:
                raise self.refusal("was written by another version of hexinfer")
            case {
                "source": {"line": int(line), "digest": str(digest), "model": str(model)},
                "error": error,
            } if 0 < line < 1 << 63:
                return Source(line, digest, model, error is not None)
        raise self.refusal(f"has something other than a result of run-batch on line {number}")


def _parsed(text: bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_torn(text: bytes) -> bool:
    if text.endswith(b"\n"):
        return False
    start = text.rstrip(b"\0")[: len(_OPENING)]  # a power cut may leave zeros
    return bool(start) and _OPENING.startswith(start) and _parsed(text) is None
