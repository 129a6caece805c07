"""Which lines have their result and which ids are taken. On disk, so that memory stays flat."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from ...domain import HexinferError
from ...domain.checks import brief
from ..schema import JsonObject
from .input_file import CustomId, InputFile, Line, LineError, read_custom_id
from .output_file import OutputFile


class Ledger:
    """An input, and an output that is known to be its own."""

    def __init__(self, lines: InputFile, results: OutputFile, tables: sqlite3.Connection) -> None:
        self._lines, self._results, self._tables = lines, results, tables
        self.total = self.done = self.failed = 0
        tables.execute("CREATE TABLE results (line INTEGER PRIMARY KEY, digest TEXT)")
        tables.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        self._read_results()
        self._match_lines()
        results.repair()

    def pending(self) -> Iterator[Line]:
        return (line for line in self._lines if self._digest_of_result(line) is None)

    def custom_id(self, line: Line, fields: JsonObject) -> CustomId:
        """It belongs to the first line that has it."""
        given = read_custom_id(fields)
        key = json.dumps(given)
        self._tables.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, line.number))
        [first] = self._tables.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
        if first != line.number:
            reason = f"Line {first} has the custom_id {brief(given)} too. Give each its own."
            raise LineError("duplicate_custom_id", reason)
        return given

    def record(
        self,
        line: Line,
        custom_id: CustomId | None,
        response: JsonObject | None,
        error: LineError | None,
    ) -> None:
        self._results.append(line, custom_id, response, error)
        self.done += 1
        self.failed += error is not None

    def _read_results(self) -> None:
        for source in self._results.sources():
            if source.model != self._results.model:
                raise self._results.refusal(f"has the results of the model {brief(source.model)}")
            try:
                self._tables.execute("INSERT INTO results VALUES (?, ?)", source[:2])
            except sqlite3.IntegrityError:
                raise self._results.refusal(f"has two results for line {source.line}") from None
            self.done += 1
            self.failed += source.failed

    def _match_lines(self) -> None:
        matched, path = 0, self._lines.path
        for line in self._lines:
            self.total += 1
            with contextlib.suppress(LineError):
                self.custom_id(line, line.fields())
            if (digest := self._digest_of_result(line)) is None:
                continue
            if digest != line.digest:
                raise self._results.refusal(f"answers another line {line.number} than {path} has")
            matched += 1
        if matched < self.done:
            raise self._results.refusal(f"answers lines that {path} does not have")

    def _digest_of_result(self, line: Line) -> str | None:
        found = self._tables.execute("SELECT digest FROM results WHERE line = ?", (line.number,))
        return next((digest for (digest,) in found.fetchall()), None)


@contextlib.contextmanager
def open_ledger(source: Path, target: Path, model: str, longest_line: int) -> Iterator[Ledger]:
    with contextlib.closing(InputFile(source, longest_line)) as lines:
        lines.check()
        if target.exists() and target.samefile(source):
            raise HexinferError(f"{target} is the input itself. Name another file with -o.")
        with (
            contextlib.closing(OutputFile(target, model)) as results,
            # With no name, it is a temporary file that even a kill removes.
            contextlib.closing(sqlite3.connect("")) as tables,
        ):
            yield Ledger(lines, results, tables)
