"""The checkpoint port, over GGUF files."""

import mmap
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ....domain.dtypes import DType
from ....ports.tensors import torch_dtype
from .header import Stored, damaged
from .tensor_map import Mapped


class GGUFCheckpoint:
    """Maps each tensor afresh, so that its pages go when the tensor is dropped."""

    def __init__(self, paths: Sequence[Path], tensors: Mapping[str, Mapped]) -> None:
        self._paths, self._tensors = paths, tensors

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def read(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        file = str(self._paths[0])
        if not (mapped := self._tensors.get(name)):
            raise damaged(file, f"it has no tensor for {name}")
        stored = mapped.stored
        if shape and shape != mapped.shape:
            raise damaged(file, f"its settings do not fit {stored.name}, of {list(stored.shape)}")
        tensor = self._floats(stored) if mapped.floats else self._bytes(stored)
        # A download that sets aside the whole size first leaves zeros where it stopped.
        if stored.name.endswith(".attn_norm.weight") and not tensor.any():
            raise damaged(str(self._paths[stored.part]), f"{stored.name} is all zeros")
        if mapped.latent_values:
            halves = (tensor.transpose(1, 2).float(), self._floats(mapped.latent_values).float())
            tensor = torch.cat(halves, 1).flatten(0, 1)
        if mapped.permuted_heads:
            pairs = tensor.unflatten(0, (mapped.permuted_heads, -1, 2))
            tensor = pairs.transpose(1, 2).flatten(0, 2)
        if name.endswith(".A_log"):  # stored as the decay's rate
            return tensor.double().neg().log().float()
        return tensor.float() - mapped.shift if mapped.shift else tensor

    def _floats(self, stored: Stored) -> Tensor:
        data = self._bytes(stored)
        if isinstance(stored.type.format, DType):
            return data.view(torch_dtype(stored.type.format))
        import gguf

        kind = gguf.GGMLQuantizationType(stored.type.number)
        return torch.from_numpy(gguf.dequantize(data.numpy(), kind))

    def _bytes(self, stored: Stored) -> Tensor:
        path, lead = self._paths[stored.part], stored.offset % mmap.ALLOCATIONGRANULARITY
        try:
            with path.open("rb") as file:
                pages = mmap.mmap(
                    file.fileno(),
                    lead + stored.nbytes,
                    access=mmap.ACCESS_COPY,
                    offset=stored.offset - lead,
                )
        except (OSError, ValueError) as error:
            raise damaged(str(path), f"{stored.name} cannot be read ({error})") from None
        return torch.frombuffer(pages, dtype=torch.uint8, offset=lead).view(*stored.shape[:-1], -1)
