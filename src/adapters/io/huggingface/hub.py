"""Fetching a model's files from the Hugging Face hub. What is cached needs no network."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import errors

from ....domain.errors import HexinferError
from ....domain.units import format_bytes
from . import folder as files

T = TypeVar("T")
_LISTING_SECONDS = 10


class HubModel:
    """Each method returns the snapshot's folder, with the files of its name in it."""

    def __init__(self, name: str, revision: str | None, cache: str | None) -> None:
        self._name = name
        self._revision = revision
        self._cache = cache

    def with_config(self) -> Path:
        return self._cached or self._download([files.CONFIG])

    def with_settings(self) -> Path:
        if self._whole:
            return self._whole
        listed = self._listing[1]
        templates = (name for name in listed if name.startswith(f"{files.MORE_CHAT_TEMPLATES}/"))
        folder = self._download([*(name for name in files.SETTINGS if name in listed), *templates])
        for marker in (_absence(folder, name) for name in files.SETTINGS if name not in listed):
            with contextlib.suppress(OSError):  # a read-only cache asks again next time
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        return folder

    def with_weights(self) -> Path:
        if self._whole:
            return self._whole
        folder, listed = self.with_settings(), self._listing[1]
        if files.WEIGHTS not in listed and files.WEIGHTS_INDEX in listed:
            self._download([files.WEIGHTS_INDEX])
        shards = files.weight_files(folder, listed, self._name)
        if missing := [shard for shard in shards if not (folder / shard).exists()]:
            size = sum(listed.get(shard, 0) for shard in missing)
            amount = f" ({format_bytes(size)})" if size else ""
            print(f"Downloading {self._name}{amount}", file=sys.stderr)
        return self._download(shards)

    @functools.cached_property
    def _cached(self) -> Path | None:
        config = self._ask(
            lambda: huggingface_hub.try_to_load_from_cache(
                self._name, files.CONFIG, cache_dir=self._cache, revision=self._revision
            )
        )
        return Path(config).parent if isinstance(config, str) else None

    @functools.cached_property
    def _whole(self) -> Path | None:
        """The cached snapshot, if nothing is missing from it or nothing more can be had."""
        folder = self._cached
        if folder is None:
            return None
        try:
            shards = files.weight_files(folder, files.files_in(folder), self._name)
        except HexinferError:
            return None
        if not all((folder / shard).exists() for shard in shards):
            return None
        # Another program may have fetched the weights and left the rest.
        if all(
            (folder / name).exists() or _absence(folder, name).exists() for name in files.SETTINGS
        ):
            return folder
        try:
            self._listing  # noqa: B018 (asks the hub)
        except HexinferError:
            return folder
        return None

    @functools.cached_property
    def _listing(self) -> tuple[str | None, dict[str, int]]:
        """The commit to fetch, and the size of each of its files."""
        # Stay on the commit whose config.json the plan was made from.
        revision = self._cached.name if self._cached else self._revision
        info = self._ask(
            lambda: huggingface_hub.HfApi().model_info(
                self._name, revision=revision, timeout=_LISTING_SECONDS, files_metadata=True
            )
        )
        return info.sha, {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def _download(self, names: Iterable[str]) -> Path:
        commit, listed = self._listing
        if files.CONFIG not in listed:
            raise HexinferError(f"{self._name} has no {files.CONFIG}. Use a transformers model.")
        fetch = functools.partial(
            huggingface_hub.HfApi().hf_hub_download, self._name, cache_dir=self._cache
        )
        # Asking by the user's revision records which commit it means, for offline starts.
        revision = commit if self._cached else self._revision
        folder = Path(self._ask(lambda: fetch(files.CONFIG, revision=revision))).parent
        for name in names:
            if not (folder / name).exists():
                self._ask(functools.partial(fetch, name, revision=folder.name))
        return folder

    def _ask(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except Exception as error:  # the HTTP library under the hub's client varies by release
            raise HexinferError(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        name = self._name
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError):
            return f"{name} is neither a folder nor a hub name such as owner/model."
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {self._revision}. Check --revision."
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            at = f" at revision {self._revision}" if self._revision else ""
            return (
                f"There is no folder {name}, and the hub has no such model{at} for you. "
                "Check the name; for a private model, run `hf auth login` or set HF_TOKEN."
            )
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        return (
            f"{name} is not in the cache, and fetching it failed: {cause} "
            "Check the network, the disk and HF_HUB_OFFLINE, or give the path of a folder."
        )


def _absence(snapshot: Path, name: str) -> Path:
    """Where the hub's cache records that a commit has no such file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name
