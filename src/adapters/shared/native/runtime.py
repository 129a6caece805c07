"""The ports, over the C++ module. That module checks every tensor itself."""

import itertools
import threading
from collections.abc import Sequence

import attrs
from torch import Tensor

from ....domain.cache.turboquant import TURBOQUANT_BACKEND
from ....domain.errors import HexinferError
from ....domain.model.spec import AttentionSpec
from ....ports import (
    AttentionBatch,
    Command,
    Kernels,
    KernelSettings,
    LayerCache,
    Norm,
    PackedWeight,
    Program,
    SampleResults,
    SampleSettings,
    StepShape,
    Weight,
    check_attend,
    check_store,
)
from ....ports.ops.checks import FOREIGN_WEIGHT, check_packed_attend, check_packed_store
from ....ports.ops.turboquant import TurboQuant
from ..torch_device import Loop, TorchDevice
from . import _kernels
from .onednn import open_session
from .packing import Layer, Packed, Packer, Share
from .turboquant import with_tables


def native_kernels(isa: str, settings: KernelSettings, backend: str) -> Kernels:
    executor = _kernels.Executor(isa, settings.threads)
    library = open_session(settings.threads) if settings.linear_backend == "onednn" else None
    packer = Packer(executor, library)
    return Kernels(
        device=_Device(),
        embed=_Embed(executor),
        linear=_Linear(executor, packer),
        gated_linear=_GatedLinear(executor, packer),
        int8_sums=_Int8Sums(executor, packer),
        sample=_Sample(executor),
        attention={
            backend: _Attention(executor),
            TURBOQUANT_BACKEND.name: TurboQuant(_Attention(executor), _PackedAttention(executor)),
        },
    )


@attrs.frozen(eq=False)
class _Native:
    """One op or a run of them: a single call, with the GIL released."""

    executor: _kernels.Executor
    program: _kernels.Program

    def run(self, shape: StepShape) -> None:
        # Only the main thread gets signals, so only it pays to look for Ctrl-C.
        self.program.run(shape, threading.current_thread() is threading.main_thread())


class _Device(TorchDevice):
    def compile(self, commands: Sequence[Command]) -> Program:
        runs: list[Command] = []
        for executor, group in itertools.groupby(commands, _executor_of):
            if executor is None:
                runs += group
            else:
                programs = [command.program for command in group if isinstance(command, _Native)]
                runs.append(_Native(executor, executor.join(programs)))
        return runs[0] if len(runs) == 1 else Loop(runs)


def _executor_of(command: Command) -> _kernels.Executor | None:
    return command.executor if isinstance(command, _Native) else None


def _tensors(group: SampleSettings | SampleResults) -> dict[str, Tensor]:
    return attrs.asdict(group, recurse=False)


@attrs.frozen
class _Op:
    executor: _kernels.Executor

    def _command(self, program: _kernels.Program) -> Command:
        return _Native(self.executor, program)

    def _ours(self, weight: PackedWeight, *, gated: bool) -> Packed:
        if isinstance(weight, Packed) and (weight.executor, weight.gated) == (self.executor, gated):
            return weight
        raise HexinferError(FOREIGN_WEIGHT)


class _Embed(_Op):
    def reads(self, weight: PackedWeight) -> bool:
        if not isinstance(weight, Packed) or weight.executor is not self.executor:
            return False
        first, *others = weight.layers
        return not others and first.panels is not None and first.scales is None

    def bind(self, tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> Command:
        if isinstance(table, Tensor):
            return self._command(self.executor.embed(tokens, table, out))
        if not self.reads(table):
            raise HexinferError("This packed weight cannot serve as a table. Pass a tensor.")
        layer = self._ours(table, gated=False).layers[0]
        return self._command(self.executor.embed_packed(tokens, layer, out))


@attrs.frozen
class _Linear(_Op):
    packer: Packer

    def pack(self, parts: Sequence[Weight]) -> PackedWeight:
        return self.packer.pack(parts, gated=False)

    def bind(
        self,
        x: Tensor,
        weight: PackedWeight,
        out: Tensor,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Command:
        layers = self._ours(weight, gated=False).layers
        return self._command(self.executor.linear(layers, False, x, out, norm, residual, rows))


@attrs.frozen
class _GatedLinear(_Op):
    packer: Packer

    def pack(self, gate: Weight, up: Weight) -> PackedWeight:
        return self.packer.pack((gate, up), gated=True)

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        layers = self._ours(weight, gated=True).layers
        return self._command(self.executor.linear(layers, True, x, out, norm, None, None))


@attrs.frozen
class _Int8Sums(_Op):
    packer: Packer

    def pack(self, whole: Weight, inputs: range) -> PackedWeight:
        return self.packer.pack_share(whole, inputs)

    def extremes(self, x: Tensor, weight: PackedWeight, out: Tensor) -> Command:
        return self._command(self.executor.extremes(self._layer(weight), x, out))

    def sums(self, x: Tensor, weight: PackedWeight, extremes: Tensor, out: Tensor) -> Command:
        return self._command(self.executor.sums(self._layer(weight), x, extremes, out))

    def finish(
        self,
        sums: Tensor,
        weight: PackedWeight,
        extremes: Tensor,
        out: Tensor,
        *,
        residual: Tensor | None = None,
    ) -> Command:
        layer = self._layer(weight)
        return self._command(self.executor.finish(layer, sums, extremes, out, residual))

    def _layer(self, weight: PackedWeight) -> Layer:
        if not isinstance(weight, Share):
            raise HexinferError(FOREIGN_WEIGHT)
        return self._ours(weight.packed, gated=False).layers[0]


class _Attention(_Op):
    """The C++ goes by the planes' own dtype. The ports' checks hold that against `cache.dtype`."""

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
        return self._command(
            self.executor.store(spec, cache, batch.tensors(), qkv, rope, query_norm, key_norm)
        )

    def attend(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        out: Tensor,
    ) -> Command:
        check_attend(queries, spec, batch, cache, out, prefix_lm=True)
        return self._command(self.executor.attend(spec, cache, batch.tensors(), queries, out))


class _PackedAttention(_Op):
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
        check_packed_store(qkv, spec, batch, cache, rope, query_norm, key_norm)
        layer = (spec, with_tables(cache, spec), batch.tensors())
        return self._command(self.executor.store(*layer, qkv, rope, query_norm, key_norm))

    def attend(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        out: Tensor,
    ) -> Command:
        check_packed_attend(queries, spec, batch, cache, out)
        layer = (spec, with_tables(cache, spec), batch.tensors())
        return self._command(self.executor.attend(*layer, queries, out))


class _Sample(_Op):
    def bind(
        self, logits: Tensor, settings: SampleSettings, results: SampleResults, *, vocabulary: int
    ) -> Command:
        return self._command(
            self.executor.sample(logits, _tensors(settings), _tensors(results), vocabulary)
        )
