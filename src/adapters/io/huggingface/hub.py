"""Fetching a model's files from the Hugging Face hub. What is cached needs no network."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from ....domain.errors import HexinferError
from ....domain.units import format_bytes
from . import folder as files
from .weight_files import WeightFiles, entry_file, files_in, is_index, weight_files

_log = logging.getLogger("hexinfer")
_LISTING_SECONDS = 10


class HubModel:
    """Each method returns the snapshot's folder, with the files of its name in it."""

    def __init__(self, name: str, revision: str | None, cache: str | None) -> None:
        self._name = name
        self._revision = revision
        self._cache = cache
        self._listing: dict[str, int] | None = None

    def with_config(self) -> Path:
        return self._snapshot

    def with_settings(self) -> Path:
        return self._settled

    def with_weights(self) -> tuple[Path, WeightFiles]:
        folder = self._settled
        with contextlib.suppress(HexinferError):  # the hub's list decides what is wrong
            weights = weight_files(folder, entry_file(folder, files_in(folder), self._name))
            if all((folder / shard).exists() for shard in weights.shards):
                return folder, weights
        listed = self._list(folder.name, "weights")
        entry = entry_file(folder, listed, self._name)
        if is_index(entry):
            self._download([entry])
        weights = weight_files(folder, entry)
        if missing := [shard for shard in weights.shards if not (folder / shard).exists()]:
            size = sum(listed.get(shard, 0) for shard in missing)
            amount = f" ({format_bytes(size)})" if size else ""
            print(f"Downloading {self._name}{amount}", file=sys.stderr)
        self._download(missing)
        return folder, weights

    @functools.cached_property
    def _snapshot(self) -> Path:
        """Its name is the commit, which every later request keeps to."""
        with self._explaining(files.CONFIG):
            cached = huggingface_hub.try_to_load_from_cache(
                self._name, files.CONFIG, cache_dir=self._cache, revision=self._revision
            )
        if isinstance(cached, str):
            return Path(cached).parent
        if files.CONFIG not in self._list(self._revision, files.CONFIG):
            raise HexinferError(f"{self._name} has no {files.CONFIG}. Use a transformers model.")
        # Asking by the user's revision records which commit it means, for offline starts.
        return self._fetch(files.CONFIG, self._revision).parent

    @functools.cached_property
    def _settled(self) -> Path:
        """The snapshot, once each setting is either in it or known not to exist."""
        folder = self._snapshot
        unknown = ", ".join(
            name
            for name in files.settings_read(folder)
            if not ((folder / name).exists() or _absence(folder, name).exists())
        )
        if not unknown:
            return folder
        if constants.HF_HUB_OFFLINE:
            _log.warning(
                f"HF_HUB_OFFLINE is set, so {self._name} starts without these files, which it may "
                f"have on the hub: {unknown}. One start with the hub in reach settles that."
            )
            return folder
        listed = self._list(folder.name, unknown)
        # First, because only a missing setting brings a later start back here.
        self._download(name for name in listed if name.startswith(f"{files.MORE_CHAT_TEMPLATES}/"))
        self._download(name for name in files.SETTINGS if name in listed)
        for marker in (_absence(folder, name) for name in files.SETTINGS if name not in listed):
            with contextlib.suppress(OSError):  # a read-only cache asks again next time
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        return folder

    def _list(self, revision: str | None, wanted: str) -> dict[str, int]:
        """The size of each of the model's files."""
        if self._listing is None:
            with self._explaining(wanted):
                info = huggingface_hub.HfApi().model_info(
                    self._name, revision=revision, timeout=_LISTING_SECONDS, files_metadata=True
                )
                if not info.siblings:
                    raise ValueError("The hub's answer lists no files.")
            self._listing = {file.rfilename: file.size or 0 for file in info.siblings}
        return self._listing

    def _download(self, names: Iterable[str]) -> None:
        folder = self._snapshot
        for name in names:
            if (folder / name).exists():
                continue
            if name not in self._list(folder.name, name):
                raise HexinferError(
                    f"{self._name} names {name} as its weights, and the hub has no such file. "
                    "Try another --revision."
                )
            try:
                self._fetch(name, folder.name)
            finally:
                # The client records a 404 as an absence, though the hub listed the file.
                with contextlib.suppress(OSError):
                    _absence(folder, name).unlink()

    def _fetch(self, name: str, revision: str | None) -> Path:
        with self._explaining(name):
            return Path(
                huggingface_hub.HfApi().hf_hub_download(
                    self._name, name, revision=revision, cache_dir=self._cache
                )
            )

    @contextlib.contextmanager
    def _explaining(self, wanted: str) -> Iterator[None]:
        try:
            yield
        except errors.HFValidationError as error:
            raise HexinferError(
                f"{self._name} is neither a folder nor a hub name such as owner/model."
            ) from error
        except Exception as error:  # the HTTP library under the hub's client varies by release
            raise HexinferError(self._explain(error, wanted)) from error

    def _explain(self, error: Exception, wanted: str) -> str:
        name, partly_cached = self._name, wanted != files.CONFIG
        lack = f"{name} is not in the cache"
        if partly_cached:
            lack = f"The cache lacks {wanted} of {name}"
        offline = ""
        if wanted.partition(",")[0] in files.SETTINGS and partly_cached:
            offline = " To start with only what is cached, set HF_HUB_OFFLINE=1."
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{lack}, and the model is gated. Accept its terms at "
                f"https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN.{offline}"
            )
        if isinstance(error, errors.RevisionNotFoundError) and not partly_cached:
            return f"{name} has no revision {self._revision}. Check --revision."
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            sign_in = "for a private model, run `hf auth login` or set HF_TOKEN."
            if partly_cached:
                return f"{lack}, and the hub answered {status}. Try again; {sign_in}{offline}"
            at = f" at revision {self._revision}" if self._revision else ""
            return (
                f"There is no folder {name}, and the hub has no such model{at} for you. "
                f"Check the name; {sign_in}"
            )
        if constants.HF_HUB_OFFLINE:
            return f"{lack}, and HF_HUB_OFFLINE is set. Unset it, or give the path of a folder."
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        return (
            f"{lack}, and fetching failed: {cause}. "
            f"Check the network and the disk, or give the path of a folder.{offline}"
        )


def _absence(snapshot: Path, name: str) -> Path:
    """Where the hub's cache records that a commit has no such file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name
