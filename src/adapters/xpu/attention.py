"""The `flash_attn` backend: it binds torch's tensors to the SYCL kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import attrs
import torch
from torch import Tensor

from ...domain.errors import HexinferError, UnavailableError
from ...domain.model.spec import AttentionSpec
from ...ports import (
    AttentionBatch,
    Command,
    LayerCache,
    Norm,
    StepShape,
    check_attend,
    check_declared,
    check_store,
)
from ...ports.tensors import dtype_name
from ..shared.triton.target import Target
from .declaration import FLASH_ATTENTION
from .queue import Launch, Submit

if TYPE_CHECKING:
    from . import _sycl


@attrs.frozen(eq=False)
class _SyclCommand:
    capturable = True
    _submit: Callable[[Launch], None]
    _launch: Callable[[int, StepShape], None]
    _held: list[torch.UntypedStorage]
    """The native side has only their addresses."""

    def run(self, shape: StepShape) -> None:
        self._submit(lambda queue: self._launch(queue, shape))


class _Binding:
    """Turns one command's arguments into the extension's, and holds on to their memory."""

    def __init__(self, target: Target, spec: AttentionSpec) -> None:
        if lacks := target.facts.missing_backends.get(FLASH_ATTENTION.name):
            raise UnavailableError(f"{FLASH_ATTENTION.name} lacks {lacks}. Or use triton_attn.")
        from . import _sycl

        self.native, self._device = _sycl, target.device.torch_device
        self.heads = _sycl.Heads(spec.heads, spec.kv_heads, spec.head_size)
        self.held: list[torch.UntypedStorage] = []

    def tensor(self, tensor: Tensor) -> _sycl.Tensor:
        if tensor.device != self._device:
            raise HexinferError(f"A tensor is on {tensor.device}; move it to {self._device}.")
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        self.held.append(storage)
        extent = storage.nbytes() - int(tensor.storage_offset()) * tensor.element_size()
        dtype = self.native.Type.__members__[dtype_name(tensor)]
        return self.native.Tensor(address, extent, dtype, tensor.shape, tensor.stride())

    def norm(self, norm: Norm | None) -> _sycl.Norm | None:
        return None if norm is None else self.native.Norm(self.tensor(norm.weight), norm.eps)

    def layer(self, batch: AttentionBatch, cache: LayerCache) -> _sycl.Layer:
        keys, values = (self.tensor(cache.planes[name]) for name in ("key", "value"))
        scales = (cache.key_scale, cache.value_scale) if cache.dtype.uses_fp8 else (1.0, 1.0)
        entries = {k: self.tensor(v) for k, v in batch.tensors().items()}
        return self.native.Layer(self.heads, keys, values, *scales, entries)


class FlashAttention:
    """Its commands share scratch memory, so queue them all in one order."""

    def __init__(self, target: Target, index: int, submit: Submit) -> None:
        self._target, self._submit = target, partial(submit, index)

    def store(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        *,
        rope: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Command:
        check_store(qkv, spec, batch, cache, rope, query_norm, key_norm)
        check_declared(FLASH_ATTENTION, qkv, spec, cache)
        bind = _Binding(self._target, spec)
        op = bind.native.Store(
            bind.layer(batch, cache),
            bind.tensor(qkv),
            bind.tensor(rope),
            bind.norm(query_norm),
            bind.norm(key_norm),
        )
        return _SyclCommand(self._submit, lambda queue, step: op.run(queue, step.tokens), bind.held)

    def attend(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        out: Tensor,
    ) -> Command:
        check_attend(queries, spec, batch, cache, out)
        check_declared(FLASH_ATTENTION, queries, spec, cache)
        bind, processors = _Binding(self._target, spec), self._target.tuning.processors
        floats = bind.heads.scratch_floats(len(batch.lengths), processors)
        op = bind.native.Attend(
            bind.layer(batch, cache),
            bind.tensor(queries),
            bind.tensor(out),
            bind.tensor(self._target.scratch("runs", (max(1, floats),), torch.float32)),
            spec.scale,
            spec.window,
            processors,
        )
        return _SyclCommand(
            self._submit, lambda queue, step: op.run(queue, step.tokens, step.sequences), bind.held
        )
