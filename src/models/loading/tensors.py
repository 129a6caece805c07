"""Reading a checkpoint's tensors by name, and refusing those that its config does not imply."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from ...domain.dtypes import MODEL_DTYPES, DType
from ...domain.errors import HexinferError
from ...ports import Checkpoint
from ...ports.tensors import dtype_name

if TYPE_CHECKING:
    from torch import Tensor

_log = logging.getLogger("hexinfer")
_NAMES_SHOWN = 12
# Old checkpoints store these, and they follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


class TensorReader:
    """Its tensors are views of the checkpoint's files, so what is not used is never read."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: DType,
        renames: Sequence[tuple[str, str]] = (),
        skipped: tuple[str, ...] = (),
    ) -> None:
        self._checkpoint, self._dtype = checkpoint, dtype
        self.names = {renamed(name, renames): name for name in checkpoint.names}
        """As the model spells each, and as it is stored."""
        self._unread = {
            name for name in self.names if not (name.endswith(_DERIVED) or name.startswith(skipped))
        }

    def share_reads(self, share: Callable[[bytes], Sequence[bytes]]) -> None:
        """With the other ranks: a tensor that any has read is used."""
        names = sorted(self.names)
        for unread in share(bytes(name in self._unread for name in names)):
            self._unread.intersection_update(itertools.compress(names, unread))

    def report_unused(self, model: str, required: tuple[str, ...], *, warn: bool) -> None:
        """transformers too passes over a tensor that the family lacks, so most only warn."""
        if missed := [n for n in self._unread if n.startswith(required) and "_scale" not in n]:
            raise HexinferError(
                f"{self._lacks(model, missed)} Its layers differ from this LlamaVariant's: correct "
                "the variant, or write the model's own forward."
            )
        if warn and self._unread:
            _log.warning("%s Check its config.json.", self._lacks(model, self._unread))

    def read(self, name: str, shape: tuple[int, ...], dtype: DType | None = None) -> Tensor:
        tensor = self._fetch(name, shape, dtype or self._dtype)
        if tuple(tensor.shape) != shape:
            raise _misshapen(name, tensor, shape)
        return _typed(name, tensor, dtype)

    def table(self, name: str, shape: tuple[int, int], dtype: DType) -> Tensor:
        """As `read`, though files may leave out a dimension of size 1."""
        return _typed(name, self._table(name, shape, dtype), dtype)

    def scales(self, name: str, shape: tuple[int, int], usual: DType | None = None) -> Tensor:
        """A table of finite floats, in the file's own type unless that is only an exponent."""
        import torch

        stored = self._table(name, shape, usual or DType.FLOAT32)
        if dtype_name(stored) in ("float8_e8m0fnu", "uint8"):
            stored = (stored.view(torch.uint8).double() - 127).exp2().float()
        return _finite(name, _typed(name, stored, None))

    def channel_scales(self, name: str, outputs: int) -> Tensor:
        stored = self._fetch(name, (outputs, 1), DType.FLOAT32)
        if stored.numel() != 1 and tuple(stored.shape) not in ((outputs,), (outputs, 1)):
            raise _misshapen(name, stored, (outputs, 1))
        return _finite(name, stored.float().reshape(-1).expand(outputs).contiguous())

    def scale(self, name: str) -> float:
        scale = self.number(name, DType.FLOAT32)
        if not 0 < scale < math.inf:
            raise HexinferError(f"The scale {name} is {scale}. Calibrate the model again.")
        return scale

    def number(self, name: str, dtype: DType) -> float:
        stored = self._fetch(name, (1,), dtype)
        if stored.numel() != 1:
            raise _misshapen(name, stored, (1,))
        return float(stored.float().item())

    def expect_zeros(self, name: str) -> None:
        if name in self.names and self._fetch(name, (1,), DType.INT8).float().any():
            raise HexinferError(
                f"The tensor {name} is not zero, and config.json declares a symmetric scheme. "
                "Quantise the model again."
            )

    def peek(self, name: str) -> Tensor:
        """One of `names` as it is stored, which does not count as a use."""
        return self._checkpoint.read(self.names[name], (), self._dtype)

    def pass_over(self, *names: str) -> None:
        """They are not needed, and so not worth a warning."""
        self._unread.difference_update(names)

    def _table(self, name: str, shape: tuple[int, int], dtype: DType) -> Tensor:
        stored = self._fetch(name, shape, dtype)
        if stored.squeeze().shape != tuple(size for size in shape if size > 1):
            raise _misshapen(name, stored, shape)
        return stored.reshape(shape)

    def _lacks(self, model: str, unread: Collection[str]) -> str:
        shown = ", ".join(sorted(self.names[name] for name in unread)[:_NAMES_SHOWN])
        more = f" and {len(unread) - _NAMES_SHOWN} more" if len(unread) > _NAMES_SHOWN else ""
        return f"The checkpoint has tensors that {model} does not use: {shown}{more}."

    def _fetch(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        self._unread.discard(name)
        return self._checkpoint.read(self.names.get(name, name), shape, dtype)


def renamed(name: str, renames: Sequence[tuple[str, str]]) -> str:
    found = (
        ours + name.removeprefix(stored) for stored, ours in renames if name.startswith(stored)
    )
    return next(found, name)


def _typed(name: str, tensor: Tensor, dtype: DType | None) -> Tensor:
    if dtype_name(tensor) not in ((dtype,) if dtype else MODEL_DTYPES):
        raise HexinferError(
            f"The tensor {name} is {dtype_name(tensor)}, and config.json implies "
            f"{dtype or 'a float type'}. Check its quantization_config."
        )
    return tensor


def _finite(name: str, tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise HexinferError(f"The tensor {name} is not finite. Quantise the model again.")
    return tensor


def _misshapen(name: str, tensor: Tensor, shape: tuple[int, ...]) -> HexinferError:
    return HexinferError(
        f"The tensor {name} has shape {list(tensor.shape)}, and config.json implies {list(shape)}. "
        "Use the config that belongs to these weights."
    )
