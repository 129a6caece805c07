"""One repository on the Hugging Face hub, and why a request to it failed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from ....domain.errors import HexinferError
from . import folder as files
from .stored_dtype import Header

_LISTING_SECONDS = 10


class Repository:
    def __init__(self, name: str, revision: str | None, cache: str | None, *, entry: str) -> None:
        """`entry` is what is asked for first, when nothing is known of the repository."""
        self.name, self.revision, self._cache, self._entry = name, revision, cache, entry
        self._listing: dict[str, int] | None = None
        self.commit: str | None = None
        """That of the listing."""

    def cached(self, name: str) -> Path | None:
        with self.explaining(name):
            found = huggingface_hub.try_to_load_from_cache(
                self.name, name, cache_dir=self._cache, revision=self.revision
            )
        return Path(found) if isinstance(found, str) else None

    def cached_snapshot(self) -> Path | None:
        """The revision's folder, with whichever files have been fetched."""
        with self.explaining(self._entry), contextlib.suppress(errors.LocalEntryNotFoundError):
            return Path(
                huggingface_hub.snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self._cache,
                    allow_patterns=[],
                    local_files_only=True,
                )
            )
        return None

    def listing(self, revision: str | None, wanted: str) -> dict[str, int]:
        """The size of each of the model's files."""
        if self._listing is None:
            with self.explaining(wanted):
                info = huggingface_hub.HfApi().model_info(
                    self.name, revision=revision, timeout=_LISTING_SECONDS, files_metadata=True
                )
                if not info.siblings:
                    raise ValueError("The hub's answer lists no files.")
            self._listing = {file.rfilename: file.size or 0 for file in info.siblings}
            self.commit = info.sha
        return self._listing

    def fetch(self, name: str, revision: str | None) -> Path:
        with self.explaining(name):
            return Path(
                huggingface_hub.HfApi().hf_hub_download(
                    self.name, name, revision=revision, cache_dir=self._cache
                )
            )

    def header(self, shard: str, revision: str) -> Header:
        with self.explaining(shard):
            found = huggingface_hub.HfApi().parse_safetensors_file_metadata(
                self.name, shard, revision=revision
            )
        return {name: (each.dtype, each.shape) for name, each in found.tensors.items()}

    @contextlib.contextmanager
    def explaining(self, wanted: str) -> Iterator[None]:
        try:
            yield
        except HexinferError:
            raise
        except errors.HFValidationError as error:
            raise HexinferError(
                f"{self.name} is neither a folder nor a hub name such as owner/model."
            ) from error
        except Exception as error:  # the HTTP library under the hub's client varies by release
            raise HexinferError(self._explain(error, wanted)) from error

    def _explain(self, error: Exception, wanted: str) -> str:
        name, partly_cached = self.name, wanted != self._entry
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
            return f"{name} has no revision {self.revision}. Check --revision."
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            sign_in = "for a private model, run `hf auth login` or set HF_TOKEN."
            if partly_cached:
                return f"{lack}, and the hub answered {status}. Try again; {sign_in}{offline}"
            at = f" at revision {self.revision}" if self.revision else ""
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
