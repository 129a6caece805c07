"""Fetching a model's files from the Hugging Face hub. What is cached needs no network."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from huggingface_hub import constants

from ....domain.errors import HexinferError
from ....domain.units import format_bytes
from . import folder as files
from .repository import Repository
from .stored_dtype import Header, local_header, table_shard
from .weight_files import WeightFiles, entry_file, files_in, is_index, weight_files

_log = logging.getLogger("hexinfer")


class HubModel:
    """Each method returns the snapshot's folder, with the files of its name in it."""

    def __init__(self, name: str, revision: str | None, cache: str | None, entry: str) -> None:
        """`entry` is the file that the repository must have."""
        self._name, self._entry = name, entry
        self._repository = Repository(name, revision, cache, entry=entry)
        self._asked: set[str] = set()

    def with_config(self) -> Path:
        return self._snapshot

    def with_settings(self) -> Path:
        return self._settled

    def with_weights(self) -> tuple[Path, WeightFiles]:
        folder = self._settled
        weights = self._cached_weights() or self._listed_weights()
        if missing := [shard for shard in weights.shards if not (folder / shard).exists()]:
            listed = self._repository.listing(folder.name, "weights")
            size = sum(listed.get(shard, 0) for shard in missing)
            amount = f" ({format_bytes(size)})" if size else ""
            print(f"Downloading {self._name}{amount}", file=sys.stderr)
        self._download(missing)
        return folder, weights

    def with_file(self, name: str) -> Path:
        if name not in self._asked and self._are_unknown([name]):
            self._settle([name], name)
        self._asked.add(name)
        return self._snapshot / name

    def header(self) -> Header:
        folder = self._snapshot
        if weights := self._cached_weights():
            return local_header(folder / table_shard(weights))
        if constants.HF_HUB_OFFLINE:
            return {}
        return self._repository.header(table_shard(self._listed_weights()), folder.name)

    def _cached_weights(self) -> WeightFiles | None:
        folder = self._snapshot
        with contextlib.suppress(HexinferError):  # the hub's list decides what is wrong
            weights = weight_files(folder, entry_file(folder, files_in(folder), self._name))
            if all((folder / shard).exists() for shard in weights.shards):
                return weights
        return None

    def _listed_weights(self) -> WeightFiles:
        folder = self._snapshot
        entry = entry_file(folder, self._repository.listing(folder.name, "weights"), self._name)
        if is_index(entry):
            self._download([entry])
        return weight_files(folder, entry)

    @functools.cached_property
    def _snapshot(self) -> Path:
        """Its name is the commit, which every later request keeps to."""
        repository, entry = self._repository, self._entry
        if cached := repository.cached(entry):
            return cached.parent
        if entry not in (listed := repository.listing(repository.revision, entry)):
            cure = files.gguf_cure(self._name, listed) or "Use a transformers model."
            raise HexinferError(f"{self._name} has no {entry}. {cure}")
        # Asking by the user's revision records which commit it means, for offline starts.
        return repository.fetch(entry, repository.revision).parent

    @functools.cached_property
    def _settled(self) -> Path:
        """The snapshot, once each setting is either in it or known not to exist."""
        folder = self._snapshot
        if unknown := self._are_unknown(files.settings_read(folder)):
            listed = self._repository.listing(folder.name, unknown)
            # First, because only a missing setting brings a later start back here.
            templates = f"{files.MORE_CHAT_TEMPLATES}/"
            self._download(name for name in listed if name.startswith(templates))
            self._settle(files.SETTINGS, unknown)
        return folder

    def _are_unknown(self, names: Iterable[str]) -> str:
        """Those to ask the hub about, as a list in words."""
        folder = self._snapshot
        unknown = ", ".join(
            name
            for name in names
            if not ((folder / name).exists() or _absence(folder, name).exists())
        )
        if unknown and constants.HF_HUB_OFFLINE:
            _log.warning(
                f"HF_HUB_OFFLINE is set, so {self._name} starts without these files, which it may "
                f"have on the hub: {unknown}. One start with the hub in reach settles that."
            )
            return ""
        return unknown

    def _settle(self, names: Sequence[str], wanted: str) -> None:
        folder = self._snapshot
        listed = self._repository.listing(folder.name, wanted)
        self._download(name for name in names if name in listed)
        for marker in (_absence(folder, name) for name in names if name not in listed):
            with contextlib.suppress(OSError):  # a read-only cache asks again next time
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()

    def _download(self, names: Iterable[str]) -> None:
        folder = self._snapshot
        for name in names:
            if (folder / name).exists():
                continue
            if name not in self._repository.listing(folder.name, name):
                raise HexinferError(
                    f"{self._name} names {name} as its weights, and the hub has no such file. "
                    "Try another --revision."
                )
            try:
                self._repository.fetch(name, folder.name)
            finally:
                # The client records a 404 as an absence, though the hub listed the file.
                with contextlib.suppress(OSError):
                    _absence(folder, name).unlink()


def _absence(snapshot: Path, name: str) -> Path:
    """Where the hub's cache records that a commit has no such file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name
