"""The checkpoint port, over safetensors files."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ....domain.dtypes import DType
from ....domain.errors import HexinferError


class SafetensorsCheckpoint:
    """Opens a file afresh for each tensor, so that its pages go when the tensor is dropped."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths: dict[str, Path] = {}
        for path in paths:
            with _opened(path) as file:
                self._paths.update(dict.fromkeys(file.keys(), path))

    @property
    def names(self) -> Collection[str]:
        return self._paths.keys()

    def read(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        if name not in self._paths:
            raise HexinferError(
                f"The checkpoint has no tensor {name}. "
                "Check that config.json belongs to these weights, or fetch them again."
            )
        with _opened(self._paths[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[safe_open]:
    if not path.is_file():
        raise HexinferError(f"The weights file {path} is missing. Fetch it again.")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise HexinferError(
            f"{path} is truncated or damaged ({error}). Delete it and fetch it again."
        ) from None
