"""Which files a model's name means: a path, or a repository or folder, a colon and a type."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Protocol

from ....domain.errors import HexinferError
from .header import MAGIC

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Files that lie beside a model's, under the same type.
_COMPANION = re.compile(r"mmproj|^(mtp|imatrix)\b", re.IGNORECASE)
_TYPE = re.compile(r"[-._](UD-)?(B?F\d+|I?Q\d\w*|MXFP4\w*)(?=[-.])", re.IGNORECASE)
_BEST_PROJECTORS = ("bf16", "f16", "f32", "")


class Location(Protocol):
    @property
    def parts(self) -> list[str]:
        """The files' names."""

    def open(self, part: str) -> AbstractContextManager[tuple[BinaryIO, int]]:
        """The file and its size, without fetching all of it."""

    def fetch(self) -> list[Path]: ...

    def projectors(self) -> list["Location"]:
        """The mmproj files that may be the model's, the best first."""


def names_gguf(model: str) -> bool:
    path = Path(model).expanduser()
    with contextlib.suppress(OSError):
        if path.is_dir():
            return False
        if path.is_file():
            with path.open("rb") as file:  # Ollama's files have no suffix
                return file.read(len(MAGIC)) == MAGIC or _is_gguf(model)
    return _is_gguf(model) or bool(re.fullmatch(r"..+:[\w.-][\w./-]*", model))


def locate(model: str, revision: str | None, cache: str | None) -> Location:
    path, (holder, _, wanted) = Path(model).expanduser(), model.rpartition(":")
    if path.is_file():
        return LocalFiles(path.parent, parts_of(path.name), shared=True)
    if holder and (folder := Path(holder).expanduser()).is_dir():
        return LocalFiles(folder, choose(files_below(folder), wanted, holder))
    if not holder or holder.startswith(("/", ".", "~")) or wanted.startswith("/"):
        raise HexinferError(
            f"There is no file {model}. Check the path, or name one on the hub as "
            "owner/model:Q4_K_M or owner/model:name.gguf."
        )
    from .hub import locate_on_hub

    return locate_on_hub(holder, wanted, revision, cache)


class LocalFiles:
    def __init__(self, folder: Path, parts: list[str], *, shared: bool = False) -> None:
        """A `shared` folder may hold other models too."""
        self._folder, self.parts, self._shared = folder, parts, shared

    @contextlib.contextmanager
    def open(self, part: str) -> Iterator[tuple[BinaryIO, int]]:
        path = self._folder / part
        try:
            with path.open("rb") as file:
                yield file, path.stat().st_size
        except OSError as error:
            raise HexinferError(f"Cannot read {path}: {error.strerror}. Fetch it again.") from None

    def fetch(self) -> list[Path]:
        return [self._folder / part for part in self.parts]

    def projectors(self) -> list[Location]:
        beside = (path.name for path in self._folder.glob("*") if path.is_file())
        names = (n for n in beside if not self._shared or _stem(n) in ("", _stem(self.parts[0])))
        return [LocalFiles(self._folder, [name]) for name in projectors_among(names)]


def files_below(folder: Path) -> list[str]:
    """Repositories keep a large type's parts in a folder of their own."""
    found = (*folder.glob("*"), *folder.glob("*/*"))
    return [path.relative_to(folder).as_posix() for path in found if path.is_file()]


def parts_of(name: str) -> list[str]:
    """From any one of `NAME-00001-of-00003.gguf` and the rest."""
    if not (found := _PART.search(name)) or not int(found[2]):
        return [name]
    numbers = range(1, int(found[2]) + 1)
    return [_PART.sub(f"-{number:05}-of-{found[2]}", name) for number in numbers]


def choose(files: Collection[str], wanted: str, holder: str, *, exact: bool = False) -> list[str]:
    """The parts of the model whose name ends in `wanted`, or else, unless `exact`, contains it."""
    if wanted in files:
        return parts_of(wanted)
    # Where a model is there both whole and in parts, the whole file comes last, and stays.
    models = {
        _PART.sub("", name)[: -len(".gguf")]: name
        for name in sorted(files)
        if _is_gguf(name) and not _COMPANION.search(PurePosixPath(name).name)
    }
    word = rf"(^|[-._/]){re.escape(wanted)}"
    for pattern in (f"{word}$", f"{word}[-./]")[: 1 if exact else 2]:
        found = [name for stem, name in models.items() if re.search(pattern, stem, re.IGNORECASE)]
        if len(found) == 1:
            return parts_of(found[0])
        if found:
            raise HexinferError(
                f"{holder} has several files of {wanted}. Put one's name after the colon: "
                f"{', '.join(found)}."
            )
    if not models:
        raise HexinferError(f"{holder} has no GGUF files. Leave out :{wanted}.")
    raise HexinferError(f"{holder} has no {wanted}. It has {', '.join(models.values())}.")


def projectors_among(files: Iterable[str]) -> list[str]:
    def rank(name: str) -> int:
        return next(place for place, kind in enumerate(_BEST_PROJECTORS) if kind in name.lower())

    return sorted((n for n in sorted(files) if _is_gguf(n) and "mmproj" in n.lower()), key=rank)


def _stem(name: str) -> str:
    """What is left of a file's name without its type, its part and the words that say nothing."""
    words = re.split(r"[-._]+", _TYPE.sub("", _PART.sub("", name)).lower())
    return " ".join(word for word in words if word not in ("mmproj", "model", "gguf"))


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")
