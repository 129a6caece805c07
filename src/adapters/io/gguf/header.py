"""Parsing a GGUF file's header.

The `gguf` package's reader takes many seconds over a large vocabulary, and trusts every count.
"""

import itertools
import math
import struct
from typing import BinaryIO, NamedTuple

from ....domain.checks import brief
from ....domain.errors import HexinferError
from ....domain.model.quantization.gguf import TYPES, GGMLType

MAGIC = b"GGUF"

# The largest vocabularies have 0.5 million merges, in a header of 16 MB.
_MOST_BYTES, _MOST_ITEMS, _MOST_ENTRIES = 256 << 20, 1 << 23, 1 << 16
_READ_AHEAD = 1 << 20
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_TYPES = {each.number: each for each in TYPES.values()}
_OTHER_TYPES = {34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}


class Stored(NamedTuple):
    """Where a tensor, or a run of its first dimension, is."""

    name: str
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    type: GGMLType
    offset: int
    part: int = 0

    @property
    def nbytes(self) -> int:
        return self.type.bytes_of(math.prod(self.shape))

    def rows(self, start: int, count: int) -> "Stored":
        offset = self.offset + start * self.nbytes // self.shape[0]
        return self._replace(shape=(count, *self.shape[1:]), offset=offset)

    def item(self, index: int) -> "Stored":
        return self.rows(index, 1)._replace(shape=self.shape[1:])


class Header(NamedTuple):
    metadata: dict[str, object]
    tensors: list[Stored]


def damaged(file: str, cause: str) -> HexinferError:
    return HexinferError(f"{file} is truncated or damaged: {cause}. Fetch it again.")


def read_header(file: BinaryIO, size: int, name: str) -> Header:
    """Every tensor that it lists lies within the file's `size` bytes."""
    reader = _Reader(file, size, name)
    if size < len(MAGIC) or reader.take(len(MAGIC)) != MAGIC:
        raise HexinferError(
            f"{name} is no GGUF file. If it is a link or a page about one, fetch the file itself."
        )
    if (version := reader.number("I")) not in (2, 3):
        kind = f"of GGUF version {version}" if version & 0xFFFF else "big-endian"
        raise HexinferError(f"{name} is {kind}. Use a little-endian file of version 2 or 3.")
    tensors, keys = (reader.count(what, 12, _MOST_ENTRIES) for what in ("tensors", "keys"))
    metadata: dict[str, object] = {}
    for _ in range(keys):
        if (key := reader.text()) in metadata:
            raise damaged(name, f"it has the key {brief(key)} twice")
        metadata[key] = reader.value(key)
    listed = [reader.tensor() for _ in range(tensors)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(name, f"general.alignment is {brief(alignment)}")
    start, end = reader.at + -reader.at % alignment, 0
    for tensor in sorted(listed, key=lambda each: each.offset):
        if tensor.offset < end or tensor.offset % alignment:
            raise damaged(
                name, f"the tensor {brief(tensor.name)} is misaligned or overlaps another"
            )
        end = tensor.offset + tensor.nbytes
    if listed and start + end > size:
        raise damaged(name, f"its tensors need {start + end:,} bytes, and it has {size:,}")
    return Header(metadata, [each._replace(offset=start + each.offset) for each in listed])


class _Reader:
    def __init__(self, file: BinaryIO, size: int, name: str) -> None:
        self._file, self._size, self._name = file, size, name
        self._data = bytearray()
        self.at = 0

    def take(self, count: int) -> bytearray:
        self._reach(self.at + count)
        self.at += count
        return self._data[self.at - count : self.at]

    def number(self, code: str) -> int:
        return int.from_bytes(self.take(struct.calcsize(code)), "little")

    def count(self, what: str, least_bytes: int, most: int) -> int:
        count = self.number("Q")
        if count > min(most, (self._size - self.at) // least_bytes):
            raise damaged(self._name, f"it claims {count:,} {what} in {self._size:,} bytes")
        return count

    def text(self) -> str:
        return self._texts(1)[0]

    def value(self, key: str) -> object:
        kind = self.number("I")
        if kind != _ARRAY:
            (value,) = self._values(kind, 1, key)
            return _shortest(value) if isinstance(value, float) and _NUMBERS[kind] == "f" else value
        kind = self.number("I")
        least = struct.calcsize(_NUMBERS.get(kind, "Q"))
        return self._values(kind, self.count(f"items of {brief(key)}", least, _MOST_ITEMS), key)

    def tensor(self) -> Stored:
        name, rank = self.text(), self.number("I")
        if not 1 <= rank <= 4:
            raise damaged(self._name, f"the tensor {brief(name)} has {rank} dimensions")
        shape, number = tuple(self.number("Q") for _ in range(rank))[::-1], self.number("I")
        if number not in _TYPES:
            raise HexinferError(
                f"{self._name}: the tensor {brief(name)} has the type "
                f"{_OTHER_TYPES.get(number, number)}, which hexinfer does not read. "
                f"Use a file of these: {', '.join(TYPES)}."
            )
        kind = _TYPES[number]
        if not all(shape) or shape[-1] % kind.block:
            cause = f"the tensor {brief(name)} cannot be {kind.name} with the shape {list(shape)}"
            raise damaged(self._name, cause)
        return Stored(name, shape, kind, self.number("Q"))

    def _values(self, kind: int, count: int, key: str) -> list[object]:
        if kind == _STRING:
            return [*self._texts(count)]
        if kind not in _NUMBERS:
            raise damaged(self._name, f"{brief(key)} has the unknown value type {kind}")
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack(self.take(layout.size)))

    def _texts(self, count: int) -> list[str]:
        """One flat loop, as a vocabulary has hundreds of thousands."""
        data, at, texts = self._data, self.at, []
        for _ in itertools.repeat(None, count):
            start = at + _LENGTH.size
            if start > len(data):
                self._reach(start)
            at = start + _LENGTH.unpack_from(data, at)[0]
            if at > len(data):
                self._reach(at)
            texts.append(data[start:at].decode(errors="replace"))
        self.at = at
        return texts

    def _reach(self, end: int) -> None:
        if len(self._data) < end <= min(self._size, _MOST_BYTES):
            self._data += self._file.read(end - len(self._data) + _READ_AHEAD)
        if end > len(self._data):
            raise damaged(self._name, f"its header runs to byte {end:,} of {self._size:,}")


def _shortest(value: float) -> float:
    """The number that was written: 1e-05, and not the nearest float32's 9.99999974e-06."""
    shorter = float(f"{value:.6g}")
    return shorter if abs(value) < 1e38 and _float32(shorter) == value else value


def _float32(value: float) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded
