"""The model source port, for a hub name or a folder."""

import contextlib
from pathlib import Path
from typing import Protocol

from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from ....ports import Checkpoint, Tokenizer
from . import folder as files
from .sentence_transformers import with_pooler_config
from .stored_dtype import Header, float_dtype, local_header, table_shard
from .weight_files import WeightFiles, entry_file, files_in, weight_files


class _Location(Protocol):
    def with_config(self) -> Path: ...

    def with_settings(self) -> Path: ...

    def with_weights(self) -> tuple[Path, WeightFiles]: ...

    def with_file(self, name: str) -> Path:
        """The file's own path. It is there if the model has one."""

    def header(self) -> Header:
        """Of the file with the embedding table. No weight is fetched."""


class _Folder:
    def __init__(self, path: Path, entry: str) -> None:
        if not (path / entry).is_file():
            cure = files.gguf_cure(str(path), files_in(path)) or "Give the model's own folder."
            raise HexinferError(f"{path} has no {entry}. {cure}")
        self._path = path

    def with_config(self) -> Path:
        return self._path

    def with_settings(self) -> Path:
        folder = self._path
        templates = (folder / files.MORE_CHAT_TEMPLATES).glob("*")
        for path in (*(folder / name for name in files.settings_read(folder)), *templates):
            # A snapshot copied out of the hub's cache leaves its links' targets behind.
            if path.is_symlink() and not path.exists():
                raise HexinferError(f"{path} is a link to a missing file. Fetch it again.")
        return folder

    def with_weights(self) -> tuple[Path, WeightFiles]:
        folder = self._path
        return folder, weight_files(folder, entry_file(folder, files_in(folder), str(folder)))

    def with_file(self, name: str) -> Path:
        return self._path / name

    def header(self) -> Header:
        with contextlib.suppress(HexinferError):  # a config alone is enough for a plan
            folder, weights = self.with_weights()
            return local_header(folder / table_shard(weights))
        return {}


class HuggingFaceModel:
    def __init__(
        self,
        model: str,
        revision: str | None = None,
        cache: str | None = None,
        *,
        only_tokenizer: bool = False,
    ) -> None:
        entry = files.TOKENIZER if only_tokenizer else files.CONFIG
        path = Path(model).expanduser()
        self._location: _Location
        if model and path.is_dir():
            self._location = _Folder(path, entry)
        elif path.is_file():
            raise HexinferError(
                f"{model} is a file, and not GGUF. Give the folder that holds {entry}."
            )
        elif model.startswith(("/", ".", "~")):
            raise HexinferError(f"There is no folder {model}. Check the path.")
        else:
            from .hub import HubModel

            self._location = HubModel(model, revision, cache, entry)

    def config(self) -> Fields:
        config = files.read_json(self._location.with_config() / files.CONFIG)
        config = with_pooler_config(config, self._location.with_file)
        quantised = config.has("quantization_config") or config.has("compression_config")
        named = config.has("dtype") or config.has("torch_dtype")
        if quantised and not named and (stored := float_dtype(self._location.header())):
            return Fields({**config, "dtype": stored.value}, config.source)
        return config

    def generation_config(self) -> Fields:
        return files.read_json(self._location.with_settings() / files.GENERATION_CONFIG)

    def image_processor(self) -> Fields | None:
        fetch = self._location.with_file
        nested = files.read_json(fetch(files.PROCESSOR)).section("image_processor")
        return nested or files.read_json(fetch(files.IMAGE_PROCESSOR)) or None

    def tokenizer(self) -> Tokenizer | None:
        from .tokenizer import folder_tokenizer

        folder = self._location.with_settings()
        return folder_tokenizer(folder) if (folder / files.TOKENIZER).exists() else None

    def checkpoint(self) -> Checkpoint:
        from .checkpoint import SafetensorsCheckpoint

        return SafetensorsCheckpoint(*self._location.with_weights())
