"""The model source port, for a hub name or a folder."""

from pathlib import Path
from typing import Protocol

from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from ....ports import Checkpoint, Tokenizer
from . import folder as files


class _Location(Protocol):
    def with_config(self) -> Path: ...

    def with_settings(self) -> Path: ...

    def with_weights(self) -> Path: ...


class _Folder:
    def __init__(self, path: Path) -> None:
        if not (path / files.CONFIG).is_file():
            raise HexinferError(f"{path} has no {files.CONFIG}. Give the model's own folder.")
        self._path = path

    def with_config(self) -> Path:
        return self._path

    with_settings = with_weights = with_config


class HuggingFaceModel:
    def __init__(self, model: str, revision: str | None = None, cache: str | None = None) -> None:
        self._name = model
        path = Path(model).expanduser()
        self._location: _Location
        if model and path.is_dir():
            self._location = _Folder(path)
        elif path.is_file():
            raise HexinferError(f"{model} is a file. Give the folder that holds {files.CONFIG}.")
        elif model.startswith(("/", ".", "~")):
            raise HexinferError(f"There is no folder {model}. Check the path.")
        else:
            from .hub import HubModel

            self._location = HubModel(model, revision, cache)

    def config(self) -> Fields:
        return files.read_json(self._location.with_config() / files.CONFIG)

    def generation_config(self) -> Fields:
        return files.read_json(self._location.with_settings() / files.GENERATION_CONFIG)

    def tokenizer(self) -> Tokenizer | None:
        from .tokenizer import HuggingFaceTokenizer

        folder = self._location.with_settings()
        return HuggingFaceTokenizer(folder) if (folder / files.TOKENIZER).exists() else None

    def checkpoint(self) -> Checkpoint:
        from .checkpoint import SafetensorsCheckpoint

        folder = self._location.with_weights()
        names = files.weight_files(folder, files.files_in(folder), self._name)
        return SafetensorsCheckpoint([folder / name for name in names])
