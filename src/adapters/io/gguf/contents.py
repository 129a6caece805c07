"""The metadata and the list of tensors of a whole model, from the headers of its parts."""

import struct
from pathlib import PurePosixPath

from ....domain.checks import brief
from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from .header import Stored, damaged, read_header
from .location import Location

_MOST_FACTORS = 4096


class Contents:
    def __init__(self, location: Location) -> None:
        self._location, parts = location, location.parts
        self.name = PurePosixPath(parts[0]).name
        self.tensors: dict[str, Stored] = {}
        for index, part in enumerate(parts):
            with location.open(part) as (file, size):
                metadata, tensors = read_header(file, size, part)
            if index == 0:
                self.metadata = Fields(metadata, self.name)
            _check_place(Fields(metadata, part), index, len(parts))
            for tensor in tensors:
                if tensor.name in self.tensors:
                    raise damaged(part, f"the tensor {brief(tensor.name)} comes twice")
                self.tensors[tensor.name] = tensor._replace(part=index)
        listed = self.metadata.count("split.tensors.count", len(self.tensors), low=0)
        if listed != len(self.tensors):
            raise damaged(self.name, f"its parts have {len(self.tensors)} tensors of {listed}")

    def section(self, prefix: str) -> Fields:
        """The keys that start with `prefix` and a dot, without those."""
        start, metadata = f"{prefix}.", self.metadata
        keys = {key.removeprefix(start): metadata[key] for key in metadata if key.startswith(start)}
        return Fields(keys, f"{self.name}: {prefix}")

    def factors(self, name: str) -> list[float]:
        """A small tensor that holds settings."""
        if not (tensor := self.tensors.get(name)):
            raise damaged(self.name, f"it has no tensor {name}")
        if tensor.type.name != "F32" or len(tensor.shape) > 1 or tensor.shape[0] > _MOST_FACTORS:
            raise damaged(self.name, f"{name} is no short list of F32")
        with self._location.open(self._location.parts[tensor.part]) as (file, _):
            file.seek(tensor.offset)
            return [each for (each,) in struct.iter_unpack("<f", file.read(tensor.nbytes))]


def _check_place(metadata: Fields, index: int, parts: int) -> None:
    own, count = metadata.count("split.no", 0, low=0), metadata.count("split.count", 0, low=0) or 1
    if (own, count) != (index, parts):
        raise HexinferError(
            f"{metadata.source} is part {own + 1} of {count}. Keep all of a model's parts in one "
            f"folder, with names that end as in -{own + 1:05}-of-{count:05}.gguf."
        )
