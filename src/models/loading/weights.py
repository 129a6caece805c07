"""Handing a checkpoint's layers to the kernels, one at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ...domain.dtypes import DType
from ...domain.model.experts import ExpertsSpec
from ...domain.model.quantization import W8A8
from ...domain.model.spec import LinearSpec, Split
from ...domain.planning.plan import Plan
from ...ports import (
    Expert,
    GatedLinearOp,
    InputQuantization,
    LayerNorm,
    Norm,
    PackedWeight,
    Runtime,
    Weight,
)
from ...ports.ops.name import OpName
from ...ports.tensors import torch_dtype
from ..parallel.ops import SplitNorm, SplitTable, SplitWeight
from .stored_experts import stored_experts, stored_router
from .tensors import TensorReader

if TYPE_CHECKING:
    from torch import Tensor

_KV_SCALE_NAMES = (
    "{}_scale",
    "{0}_proj.{0}_scale",
    "qkv_proj.{}_scale",
    "attn.{}_scale",
    "kv_scale",
)


class WeightLoader:
    """Loads layers in the dtype and scheme that the plan chose.

    Among several ranks it reads only this one's part, except to scale the rows of a summed layer
    that is quantised here.
    """

    def __init__(
        self,
        tensors: TensorReader,
        runtime: Runtime,
        plan: Plan,
        advance: Callable[[int], None] = lambda parameters: None,
    ) -> None:
        self.tensors, self.plan = tensors, plan
        self._runtime, self._advance = runtime, advance
        self._norms: dict[str, Norm] = {}
        self._head: PackedWeight | None = None
        self.nbytes = 0
        self.cache_scales: list[tuple[float, float]] = []
        """What `kv_scales` has returned, in order."""

    def linear(self, *layers: LinearSpec) -> PackedWeight:
        """One layer, or several that share an input."""
        layer, sharding = layers[0], self.plan.sharding
        if self.plan.ranks == 1 or not (layer.split and layer.split.inputs):
            return self._packed(*layers)
        if not sharding.sums_exactly(layer):
            return self._joined(layer, self._packed(layer))
        share = self._runtime.int8_sums.pack(self._weight(layer), sharding.cut(layer).inputs)
        return self._joined(layer, self._counted(share))

    def gated_linear(
        self, op: OpName[GatedLinearOp], gate: LinearSpec, up: LinearSpec
    ) -> PackedWeight:
        return self._counted(self._runtime[op].pack(self._weight(gate), self._weight(up)))

    def norm(
        self, name: str, width: int, eps: float, offset: float = 0, head_order: tuple[int, ...] = ()
    ) -> Norm:
        """Every op that takes the norm in gets the same one."""
        if name not in self._norms:
            stored = _in_order(self.tensors.read(f"{name}.weight", (width,)), head_order).float()
            weight = self._own(stored + offset if offset else stored, DType.FLOAT32)
            self._norms[name] = Norm(weight, eps)
        return self._norms[name]

    def spread(self, norm: Norm, split: Split | None) -> Norm:
        """The same norm, over values that the ranks may each have a share of."""
        if split is None or self.plan.ranks == 1:
            return norm
        shares = self.plan.sharding.runs(len(norm.weight), split.head_size)
        return SplitNorm(norm.weight, norm.eps, shares)

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        weight, bias = (
            self.tensor(f"{name}.{part}", (width,), DType.FLOAT32) for part in ("weight", "bias")
        )
        return LayerNorm(weight, bias, eps)

    def tensor(self, name: str, shape: tuple[int, ...], dtype: DType | None = None) -> Tensor:
        """A float tensor on the device, by default in the plan's dtype. It is never quantised."""
        return self._own(self.tensors.read(name, shape), dtype or self.plan.dtype)

    def experts(self, mlp: str, spec: ExpertsSpec) -> PackedWeight:
        """The router `mlp.gate` and the experts `mlp.experts`, from float tensors."""
        quantize = self.plan.quantization.scheme(f"{mlp}.experts.0.gate_proj") is not None

        def expert(layers: tuple[Tensor, ...]) -> Expert:
            self._advance(sum(layer.numel() for layer in layers))
            dtype = layers[0].dtype if quantize else torch_dtype(self.plan.dtype)
            return Expert(*(layer.to(dtype) for layer in layers))

        router = stored_router(mlp, spec, self.tensors.read)
        experts = map(expert, stored_experts(mlp, spec, self.tensors.names, self.tensors.read))
        return self._counted(self._runtime.experts.pack(spec, router, experts, quantize=quantize))

    def embedding(self, name: str) -> Tensor | PackedWeight:
        """It loads the head too: the largest tensors go first, while memory is still empty."""
        table, self._head = self._embedding_and_head(name)
        return table

    def head(self) -> PackedWeight:
        assert self._head is not None, "The embedding is loaded first."
        return self._head

    def _embedding_and_head(self, embedding: str) -> tuple[Tensor | PackedWeight, PackedWeight]:
        """Tied ones share storage where the kernels can."""
        model = self.plan.whole_model
        shape, tokens = (
            (model.vocab_size, model.hidden_size),
            self.plan.sharding.cut(model.head)[0],
        )

        def rows(name: str) -> Tensor:
            whole = self.tensors.read(name, shape)
            return whole if self.plan.ranks == 1 else whole[tokens.start : tokens.stop]

        table_name, head_name = f"{embedding}.weight", f"{model.head.name}.weight"
        stored = [name for name in (table_name, head_name) if name in self.tensors.names]
        # As in transformers, a stored head that differs from the table overrules the config.
        tied = model.tied_embeddings and (
            len(stored) < 2
            or (
                model.quantization.scheme(model.head.name) is None
                and rows(table_name).equal(rows(head_name))
            )
        )
        if tied:
            table_name = head_name = stored[0] if stored else table_name
        head = self._counted(self._runtime.linear.pack([self._weight(model.head, head_name)]))
        shared = tied and self._runtime.embed.reads(head)
        table = head if shared else self._own(rows(table_name), self.plan.dtype)
        if self.plan.ranks == 1:
            return table, head
        split = SplitTable(table, tokens, inputs=model.hidden_size, outputs=model.vocab_size)
        return split, self._joined(model.head, head)

    def kv_scales(self, attention: str) -> tuple[float, float]:
        """The fp8 cache's key and value scales, under any name that checkpoints use."""
        scales = []
        for kind in "kv":
            names = (f"{attention}.{pattern.format(kind)}" for pattern in _KV_SCALE_NAMES)
            found = [self.tensors.scale(name) for name in names if name in self.tensors.names]
            self.tensors.expect_zeros(f"{attention}.{kind}_zero_point")
            scales.append(found[0] if found and self.plan.kv_cache_dtype.uses_fp8 else 1.0)
        self.cache_scales.append((scales[0], scales[1]))
        return self.cache_scales[-1]

    def _packed(self, *layers: LinearSpec) -> PackedWeight:
        return self._counted(self._runtime.linear.pack([self._weight(each) for each in layers]))

    def _joined(self, layer: LinearSpec, part: PackedWeight) -> PackedWeight:
        """Binding it gives every rank the layer's whole result."""
        sharding = self.plan.sharding
        (outputs, inputs), summed = sharding.shares(layer), sharding.sums(layer)
        return SplitWeight(
            part=part,
            inputs=len(inputs[sharding.rank]),
            outputs=layer.outputs,
            input_shares=inputs if layer.split and layer.split.inputs and not summed else None,
            output_shares=None if summed else outputs,
            int8_sums=sharding.sums_exactly(layer),
        )

    def _weight(self, layer: LinearSpec, tensor_name: str | None = None) -> Weight:
        tensors, sharding = self.tensors, self.plan.sharding
        (rows, columns), (first, stored_rows) = (
            sharding.cut(layer),
            layer.stacked or (0, layer.outputs),
        )

        def own_rows(whole: Tensor) -> Tensor:
            return _in_order(whole[first + rows.start : first + rows.stop], layer.head_order)

        bias = None
        if layer.bias:
            bias = own_rows(tensors.read(f"{layer.name}.bias", (stored_rows,))).float()
        self._advance(len(rows) * len(columns))
        if sharding.sums_exactly(layer):
            # Its op cuts it, since a scale made at load needs the whole row.
            columns = range(layer.inputs)
        elif sharding.rank and sharding.sums(layer):
            bias = None  # the sum must have it once
        scheme = self.plan.quantization.scheme(layer.name)
        dtype = None if scheme is None or scheme.at_load else DType.INT8
        stored = tensors.read(
            tensor_name or f"{layer.name}.weight", (stored_rows, layer.inputs), dtype
        )
        values = own_rows(stored[:, columns.start : columns.stop])
        if scheme is None:
            return Weight(values=values.to(torch_dtype(self.plan.dtype)), bias=bias)
        if scheme.at_load:
            return Weight(values=values, bias=bias, quantize=True)
        tensors.expect_zeros(f"{layer.name}.weight_zero_point")
        return Weight(
            values=values,
            bias=bias,
            scale=own_rows(tensors.channel_scales(f"{layer.name}.weight_scale", stored_rows)),
            inputs=self._input_quantization(layer.name, scheme),
        )

    def _input_quantization(self, layer: str, scheme: W8A8) -> InputQuantization:
        if scheme.dynamic:
            return InputQuantization(symmetric=scheme.symmetric)
        zero_point = 0
        if scheme.symmetric:
            self.tensors.expect_zeros(f"{layer}.input_zero_point")
        else:
            zero_point = int(self.tensors.number(f"{layer}.input_zero_point", DType.INT8))
        scale = self.tensors.scale(f"{layer}.input_scale")
        return InputQuantization(scale=scale, zero_point=zero_point, symmetric=scheme.symmetric)

    def _own(self, tensor: Tensor, dtype: DType) -> Tensor:
        owned = self._runtime.device.zeros(tensor.shape, dtype).copy_(tensor)
        self.nbytes += owned.nbytes
        return owned

    def _counted(self, weight: PackedWeight) -> PackedWeight:
        self.nbytes += weight.nbytes
        return weight


def _in_order(rows: Tensor, head_order: tuple[int, ...]) -> Tensor:
    if not head_order:
        return rows
    heads: Tensor = rows.unflatten(0, (-1, len(head_order)))
    return heads[:, list(head_order)].flatten(0, 1)
