"""The files of a PEFT adapter, in a folder or on the hub."""

from collections.abc import Collection, Hashable
from pathlib import Path

from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from ....ports import Checkpoint
from .folder import read_json
from .weight_files import WeightFiles, files_in

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"


class PeftFiles:
    def __init__(self, name: str, cache: str | None) -> None:
        self._folder, self._repository = Path(name).expanduser(), None
        if self._folder.is_file():
            raise HexinferError(f"{name} is a file. Give the folder that holds {_CONFIG}.")
        if self._folder.is_dir():
            _require(_CONFIG, files_in(self._folder), name)
        elif name.startswith(("/", ".", "~")):
            raise HexinferError(f"There is no folder {name}. Check the path.")
        else:
            from .repository import Repository

            self._repository = hub = Repository(name, None, cache, entry=_CONFIG)
            if not (config := hub.cached(_CONFIG)):
                _require(_CONFIG, hub.listing(None, _CONFIG), name)
                config = hub.fetch(_CONFIG, None)
            self._folder = config.parent
        self._name = name

    def config(self) -> Fields:
        return read_json(self._folder / _CONFIG)

    def checkpoint(self) -> Checkpoint:
        from .checkpoint import SafetensorsCheckpoint

        folder, hub = self._folder, self._repository
        if hub is None:
            _require(_WEIGHTS, files_in(folder), self._name)
        elif not (folder / _WEIGHTS).exists():  # the folder's name is the commit
            _require(_WEIGHTS, hub.listing(folder.name, _WEIGHTS), self._name)
            hub.fetch(_WEIGHTS, folder.name)
        return SafetensorsCheckpoint(folder, WeightFiles([_WEIGHTS], {}))

    def version(self) -> Hashable:
        if self._repository:
            return self._folder
        paths = (self._folder / name for name in (_CONFIG, _WEIGHTS))
        stats = [path.stat() for path in paths if path.exists()]
        return (self._folder, *((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats))


def _require(file: str, present: Collection[str], name: str) -> None:
    if file in present:
        return
    cure = "Give the folder that peft's save_pretrained wrote."
    if file == _WEIGHTS and "adapter_model.bin" in present:
        cure = "adapter_model.bin is a pickle, which is never read. Save it again as safetensors."
    raise HexinferError(f"{name} has no {file}. {cure}")
