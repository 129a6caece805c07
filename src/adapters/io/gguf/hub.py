"""A GGUF model on the Hugging Face hub. What is cached needs no network."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

import huggingface_hub

from ....domain.errors import HexinferError
from ....domain.units import format_bytes
from ..huggingface.repository import Repository
from .location import LocalFiles, Location, choose, files_below, projectors_among

_READ_AHEAD = 4 << 20


def locate_on_hub(name: str, wanted: str, revision: str | None, cache: str | None) -> Location:
    repository = Repository(name, revision, cache, entry=wanted)
    folder = repository.cached_snapshot()

    def cached(*, exact: bool) -> Location | None:
        files = files_below(folder) if folder else []
        with contextlib.suppress(HexinferError):  # the hub's list decides what is wrong
            parts = choose(files, wanted, name, exact=exact)
            if folder and set(parts) <= set(files):
                return LocalFiles(folder, parts)
        return None

    if found := cached(exact=True):
        return found
    try:
        listing = repository.listing(revision, wanted)
    except HexinferError:
        # A looser match counts only when the hub cannot say that it has a better one.
        if found := cached(exact=False):
            return found
        raise
    return _Remote(repository, choose(listing, wanted, name), listing)


class _Remote:
    """Headers are read in place, so that a plan or a refusal costs no download."""

    def __init__(self, repository: Repository, parts: list[str], sizes: dict[str, int]) -> None:
        if missing := [part for part in parts if part not in sizes]:
            raise HexinferError(f"{repository.name} lacks {missing[0]}. Try another --revision.")
        self._repository, self.parts, self._sizes = repository, parts, sizes

    @contextlib.contextmanager
    def open(self, part: str) -> Iterator[tuple[BinaryIO, int]]:
        repository, hub = self._repository, huggingface_hub.HfFileSystem(skip_instance_cache=True)
        with (
            repository.explaining(part),
            hub.open(
                f"{repository.name}/{part}", revision=repository.commit, block_size=_READ_AHEAD
            ) as file,
        ):
            yield cast(BinaryIO, file), self._sizes[part]

    def projectors(self) -> list[Location]:
        names = projectors_among(self._sizes)
        return [_Remote(self._repository, [name], self._sizes) for name in names]

    def fetch(self) -> list[Path]:
        repository = self._repository
        size = format_bytes(sum(self._sizes[part] for part in self.parts))
        print(f"Downloading {self.parts[0]} of {repository.name} ({size})", file=sys.stderr)
        # Asking by the user's revision records which commit it means, for offline starts.
        paths = [repository.fetch(part, repository.revision) for part in self.parts]
        if not all(repository.commit in path.parts for path in paths):
            raise HexinferError(f"{repository.name} changed while it was fetched. Try again.")
        return paths
