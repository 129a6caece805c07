"""The checkpoint port, over safetensors files."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ....domain.dtypes import DType
from ....domain.errors import HexinferError
from .weight_files import WeightFiles


class SafetensorsCheckpoint:
    """Opens a file afresh for each tensor, so that its pages go when the tensor is dropped."""

    def __init__(self, folder: Path, weights: WeightFiles) -> None:
        holders: dict[str, list[str]] = {}
        for shard in weights.shards:
            with _opened(folder / shard) as file:
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    holders.setdefault(name, []).append(shard)
        self._paths = {
            name: folder / _choose(name, shards, weights.shard_of.get(name))
            for name, shards in holders.items()
        }

    @property
    def names(self) -> Collection[str]:
        return self._paths.keys()

    def read(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        if name not in self._paths:
            raise HexinferError(
                f"The checkpoint has no tensor {name}. "
                "Check that config.json and the family fit these weights, or fetch them again."
            )
        with _opened(self._paths[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        # Early writers did not pad the header, and kernels need values at their natural alignment.
        return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def _choose(tensor: str, holders: list[str], indexed: str | None) -> str:
    """Another shard may hold a stale copy, so the index decides."""
    if indexed is not None and indexed in holders:
        return indexed
    if len(holders) > 1:
        raise HexinferError(
            f"{tensor} is in {' and '.join(holders)}, and the index names none of these. "
            "Mend the index, or fetch the model again."
        )
    return holders[0]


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
