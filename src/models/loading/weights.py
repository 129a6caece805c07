"""Handing a checkpoint's layers to the kernels, one at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import DType
from ...domain.model.quantization.schemes import W8A8, GroupedAtLoad, Scheme, stores_floats
from ...domain.model.spec import LinearSpec, Split
from ...domain.planning.plan import Plan
from ...ports import (
    QUANTIZE,
    Expert,
    GatedLinearOp,
    LayerNorm,
    Norm,
    PackedWeight,
    Runtime,
    Weight,
)
from ...ports.ops.lora import LoraWeights
from ...ports.ops.name import OpName
from ...ports.tensors import torch_dtype
from ..lora.slots import LoraSlots
from ..parallel.ops import SplitNorm, SplitTable, SplitWeight
from .balance import Gains, attention_gains, is_balanced, mlp_gains
from .encodings.stored import StoredLayer
from .layers import as_floats, as_stored, by_rank, in_head_order, map_rows, read_layer
from .stored_experts import StoredExperts, inner_share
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
        loras: LoraSlots | None = None,
    ) -> None:
        self.tensors, self.plan, self.loras = tensors, plan, loras
        self._runtime, self._advance = runtime, advance
        self._norms: dict[str, Norm] = {}
        self._gains: dict[LinearSpec, Gains] = {}
        self._ends: tuple[Tensor | PackedWeight, PackedWeight] | None = None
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

    def lora(self, layers: Sequence[LinearSpec]) -> LoraWeights | None:
        """Empty slots beside one matmul, if adapters are on. Balance its layers first."""
        if self.loras is None:
            return None
        slots = self.loras.reserve(layers, self._gains)
        self.nbytes += slots.nbytes
        return slots

    def balance_mlp(self, layers: Sequence[LinearSpec], norm: Norm | None) -> Norm | None:
        """Call it before loading gate, up and down. They then go with the norm that it returns."""
        if not self._are_balanced(layers):
            return norm
        gains = mlp_gains(self._whole(layers[0]), self._whole(layers[1]), norm)
        self._gains.update(zip(layers, gains, strict=True))
        return gains[0].undone_by(norm)

    def balance_attention(
        self, layers: Sequence[LinearSpec], value: LinearSpec, norm: Norm | None
    ) -> Norm | None:
        """The same, for the layers that share an input with attention's value."""
        if norm is None or not self._are_balanced(layers):
            return norm
        gains = attention_gains(self._whole(value))
        self._gains.update(dict.fromkeys(layers, gains))
        return gains.undone_by(norm)

    def norm(
        self, name: str, width: int, eps: float, offset: float = 0, head_order: tuple[int, ...] = ()
    ) -> Norm:
        """Every op that takes the norm in gets the same one."""
        if name not in self._norms:
            stored = in_head_order(
                self.tensors.read(f"{name}.weight", (width,)), head_order
            ).float()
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

    def share(self, values: Tensor, widths: Sequence[int] = ()) -> Tensor:
        """This rank's equal run of the columns, or of each of `widths` of them, in float32."""
        import torch

        parts = values.split(list(widths), -1) if widths else (values,)
        own = [part.chunk(self.plan.ranks, -1)[self.plan.rank] for part in parts]
        return self._own(torch.cat(own, -1), DType.FLOAT32)

    def dequantized(self, layer: str, shape: tuple[int, int]) -> Tensor:
        """A linear layer that an op absorbs: this rank's equal run of rows, in the plan's dtype."""
        own = self.plan.sharding.runs(shape[0], head_size=1)[self.plan.rank]
        stored = StoredLayer(self.tensors, layer, *shape, slice(own.start, own.stop))
        return self._own(as_floats(read_layer(stored, self._scheme(layer))), self.plan.dtype)

    def experts(self, mixture: StoredExperts) -> PackedWeight:
        held = self.plan.sharding.experts_of(mixture.spec.count)
        spec = attrs.evolve(mixture.spec, before=held.start, after=mixture.spec.count - held.stop)
        mixture = attrs.evolve(mixture, spec=spec)
        quantize = self._scheme(mixture.layers(0)[0].name) == W8A8(at_load=True)
        own = self.plan.sharding.cut(mixture.layers(held.start)[-1]).inputs

        def layer(stored: Weight, scheme: Scheme | None) -> Tensor | Weight:
            self._advance(stored.values.numel())
            weight = self._as_planned(stored, scheme)
            return weight.values if weight.values.is_floating_point() else weight

        def expert(layers: Sequence[tuple[Weight, Scheme | None]]) -> Expert:
            stored, schemes = zip(*layers, strict=True)
            # Neither a clamp nor a square lets up's rows be rescaled.
            if all(map(is_balanced, schemes)) and not (spec.clamp or spec.relu2):
                gains = mlp_gains(stored[0].values, stored[1].values)
                stored = tuple(map(Gains.applied, gains, stored))
            if len(own) < spec.inner:
                stored = inner_share(stored, own)
            *gate, up, down = map(layer, stored, schemes)
            biases = tuple(w.bias for w in stored if w.bias is not None)
            return Expert(gate[0] if gate else None, up, down, biases)

        router = mixture.router(self.tensors, self._scheme)
        experts = map(expert, mixture.experts(self.tensors, self._scheme))
        op, part = self._runtime[mixture.op], attrs.evolve(spec, inner=len(own))
        return self._counted(op.pack(part, router, experts, quantize=quantize))

    def embedding(self, name: str) -> Tensor | PackedWeight:
        """It loads the head too: the largest tensors go first, while memory is still empty."""
        self._ends = self._ends or self._embedding_and_head(name)
        return self._ends[0]

    def table(self, table: LinearSpec) -> Tensor | PackedWeight:
        """One that is not the model's embedding."""
        scheme, rows = self.plan.quantization.table_scheme(table.name), slice(0, table.outputs)
        stored = StoredLayer(self.tensors, table.name, table.outputs, table.inputs, rows)
        return self._table(read_layer(stored, scheme), scheme)

    def head(self) -> PackedWeight:
        assert self._ends, "The embedding is loaded first."
        return self._ends[1]

    def _embedding_and_head(self, embedding: str) -> tuple[Tensor | PackedWeight, PackedWeight]:
        """Tied ones share storage where the kernels can."""
        model = self.plan.whole_model
        head_name, tokens = model.head.name, self.plan.sharding.cut(model.head).outputs
        head_scheme, table_scheme = self._scheme(head_name), self._scheme(embedding)

        def rows(name: str, scheme: Scheme | None) -> Weight:
            shape, own = (model.vocab_size, model.hidden_size), slice(tokens.start, tokens.stop)
            return read_layer(StoredLayer(self.tensors, name, *shape, own), scheme)

        stored = [
            name
            for name in (embedding, head_name)
            if any(
                each.startswith(f"{name}.") and each != f"{name}.bias"
                for each in self.tensors.names
            )
        ]
        # As in transformers, a stored head that differs from the table overrules the config.
        tied = model.tied_embeddings and (
            len(stored) < 2
            or (
                stores_floats(head_scheme)
                and stores_floats(table_scheme)
                and rows(embedding, None).values.equal(rows(head_name, None).values)
            )
        )
        if tied:
            embedding = head_name = stored[0] if stored else embedding
        head = self._counted(self._runtime.linear.pack([self._weight(model.head, head_name)]))
        table: Tensor | PackedWeight = head
        if not (tied and head_scheme == table_scheme and self._runtime.embed.reads(head)):
            table = self._table(rows(embedding, table_scheme), table_scheme)
        if self.plan.ranks == 1:
            return table, head
        split = SplitTable(table, tokens, inputs=model.hidden_size, outputs=model.vocab_size)
        return split, self._joined(model.head, head)

    def _table(self, stored: Weight, scheme: Scheme | None) -> Tensor | PackedWeight:
        if scheme:
            packed = self._runtime.linear.pack([self._as_planned(stored, scheme)])
            if self._runtime.embed.reads(packed):
                return self._counted(packed)
        return self._own(as_floats(stored), self.plan.dtype)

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
            input_tiles=layer.split.tiles if layer.split else 1,
            output_shares=None if summed else outputs,
            int8_sums=sharding.sums_exactly(layer),
        )

    def _are_balanced(self, layers: Sequence[LinearSpec]) -> bool:
        return all(is_balanced(self._scheme(layer.name)) for layer in layers)

    def _whole(self, layer: LinearSpec) -> Tensor:
        return self._read(layer, range(layer.outputs)).values

    def _read(self, layer: LinearSpec, rows: range, stored_as: str | None = None) -> Weight:
        layer = as_stored(layer, self.tensors)
        if layer.split and not layer.split.inputs and (tiles := layer.split.tiles) > 1:
            return map_rows(
                self._read(attrs.evolve(layer, split=None), range(layer.outputs)),
                lambda each: by_rank(each, tiles, self.plan.ranks)[rows.start : rows.stop],
            )
        first, stored_rows = layer.stacked or (0, layer.outputs)
        if (runs := layer.runs) > 1:
            whole = attrs.evolve(layer, outputs=stored_rows, stacked=None, runs=1)
            part = slice(first // runs, (first + layer.outputs) // runs)
            return map_rows(
                self._read(whole, range(stored_rows)),
                lambda each: each.unflatten(0, (runs, -1))[:, part].flatten(0, 1)[
                    rows.start : rows.stop
                ],
            )
        own = slice(first + rows.start, first + rows.stop)
        stored = StoredLayer(self.tensors, stored_as or layer.name, stored_rows, layer.inputs, own)
        weight = read_layer(stored, self._scheme(layer.name))
        if not layer.bias:
            return weight
        bias = self.tensors.read(f"{layer.name}.bias", (stored_rows,))[own].float()
        return attrs.evolve(weight, bias=bias)

    def _weight(self, layer: LinearSpec, stored_as: str | None = None) -> Weight:
        gains, sharding = self._gains.get(layer), self.plan.sharding
        layer = as_stored(layer, self.tensors)
        (rows, columns), scheme = sharding.cut(layer), self._scheme(layer.name)
        self._advance(len(rows) * len(columns))
        weight = self._read(layer, rows, stored_as)
        if gains:
            weight = gains.applied(weight, slice(rows.start, rows.stop))
        # A sum of floats over the ranks must have the bias once.
        if sharding.rank and sharding.sums(layer) and not sharding.sums_exactly(layer):
            weight = attrs.evolve(weight, bias=None)
        # The op cuts a layer that sums exactly, since a scale made at load needs the whole row.
        if not sharding.sums_exactly(layer):
            weight = attrs.evolve(weight, values=weight.values[:, columns.start : columns.stop])
        return self._as_planned(
            map_rows(weight, lambda each: in_head_order(each, layer.head_order)), scheme
        )

    def _as_planned(self, stored: Weight, scheme: Scheme | None) -> Weight:
        left_alone = not stores_floats(scheme) and stored.values.is_floating_point()
        if scheme is None or left_alone:
            return attrs.evolve(stored, values=stored.values.to(torch_dtype(self.plan.dtype)))
        if isinstance(scheme, GroupedAtLoad):
            made = self._runtime[QUANTIZE].quantize(
                stored.values, scheme.format, rotate=scheme.rotated
            )
            return attrs.evolve(made, bias=stored.bias)
        return attrs.evolve(stored, quantize=stores_floats(scheme))

    def _scheme(self, layer: str) -> Scheme | None:
        quantization = self.plan.quantization
        if layer == self.plan.whole_model.embedding:
            return quantization.table_scheme(layer)
        return quantization.scheme(layer)

    def _own(self, tensor: Tensor, dtype: DType) -> Tensor:
        owned = self._runtime.device.zeros(tensor.shape, dtype).copy_(tensor)
        self.nbytes += owned.nbytes
        return owned

    def _counted(self, weight: PackedWeight) -> PackedWeight:
        self.nbytes += weight.nbytes
        return weight
