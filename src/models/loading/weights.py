"""Reading a checkpoint's tensors, checking them, and handing them to the kernels one at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...domain.dtypes import MODEL_DTYPES, DType
from ...domain.errors import HexinferError
from ...domain.model.experts import ExpertsSpec
from ...domain.model.quantization import W8A8
from ...domain.model.spec import LinearSpec
from ...domain.planning.plan import Plan
from ...ports import Checkpoint, InputQuantization, Norm, PackedWeight, Runtime, Weight
from ...ports.ops.experts import Expert
from ...ports.tensors import dtype_name, torch_dtype
from ..parallel.ops import SplitTable, SplitWeight
from .stored_experts import stored_experts, stored_router

if TYPE_CHECKING:
    from torch import Tensor

_KV_SCALE_NAMES = (
    "{}_scale",
    "{0}_proj.{0}_scale",
    "qkv_proj.{}_scale",
    "attn.{}_scale",
    "kv_scale",
)
# Old checkpoints store these, and they follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


class WeightLoader:
    """Loads layers by their checkpoint names, in the dtype and scheme that the plan chose.

    Among several ranks it loads this one's part. A checkpoint's tensors are views of its files, so
    the rest is never read, except to scale the rows of a summed layer that is quantised here.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        runtime: Runtime,
        plan: Plan,
        advance: Callable[[int], None] = lambda parameters: None,
    ) -> None:
        self._checkpoint = checkpoint
        self._runtime = runtime
        self._plan = plan
        self._advance = advance
        self._linears = {layer.name: layer for layer in plan.whole_model.linears}
        self._unread = {name for name in checkpoint.names if not name.endswith(_DERIVED)}
        self.nbytes = 0
        self.cache_scales: list[tuple[float, float]] = []
        """What `kv_scales` has returned, in order."""

    @property
    def unused(self) -> list[str]:
        """The checkpoint's tensors that nothing has read."""
        return sorted(self._unread)

    def linear(self, *names: str) -> PackedWeight:
        """One layer, or several that share an input."""
        layers = [self._linears[name] for name in names]
        if self._plan.ranks == 1 or not any(each.split and each.split.inputs for each in layers):
            return self._packed(*layers)
        if len(layers) > 1:
            raise HexinferError(f"{', '.join(names)}: load a layer split by its inputs on its own.")
        layer, sharding = layers[0], self._plan.sharding
        if not sharding.sums_exactly(layer):
            return self._joined(layer, self._packed(layer))
        share = self._runtime.int8_sums.pack(self._weight(layer), sharding.cut(layer).inputs)
        return self._joined(layer, self._counted(share))

    def gated_linear(self, gate: str, up: str) -> PackedWeight:
        parts = [self._weight(self._linears[name]) for name in (gate, up)]
        return self._counted(self._runtime.gated_linear.pack(*parts))

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self._own(self._read(f"{name}.weight", (width,)), DType.FLOAT32), eps)

    def tensor(self, name: str, shape: tuple[int, ...], dtype: DType | None = None) -> Tensor:
        """A float tensor on the device, by default in the plan's dtype. It is never quantised."""
        return self._own(self._read(name, shape), dtype or self._plan.dtype)

    def experts(self, mlp: str, spec: ExpertsSpec) -> PackedWeight:
        """The router `mlp.gate` and the experts `mlp.experts`, from float tensors."""
        quantize = self._plan.quantization.scheme(f"{mlp}.experts.0.gate_proj") is not None

        def expert(layers: tuple[Tensor, ...]) -> Expert:
            self._advance(sum(layer.numel() for layer in layers))
            dtype = layers[0].dtype if quantize else torch_dtype(self._plan.dtype)
            return Expert(*(layer.to(dtype) for layer in layers))

        router = stored_router(mlp, spec, self._read)
        experts = map(expert, stored_experts(mlp, spec, self._checkpoint.names, self._read))
        return self._counted(self._runtime.experts.pack(spec, router, experts, quantize=quantize))

    def skip(self, *prefixes: str) -> None:
        """Tensors that the model has no use for, and that need no warning."""
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def embedding_and_head(self, embedding: str) -> tuple[Tensor | PackedWeight, PackedWeight]:
        """The input table and the output head. Tied ones share storage where the kernels can."""
        model = self._plan.whole_model
        shape, tokens = (
            (model.vocab_size, model.hidden_size),
            self._plan.sharding.cut(model.head)[0],
        )

        def rows(name: str) -> Tensor:
            whole = self._read(name, shape)
            return whole if self._plan.ranks == 1 else whole[tokens.start : tokens.stop]

        table_name, head_name = f"{embedding}.weight", f"{model.head.name}.weight"
        stored = [name for name in (table_name, head_name) if name in self._checkpoint.names]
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
        table = head if shared else self._own(rows(table_name), self._plan.dtype)
        if self._plan.ranks == 1:
            return table, head
        split = SplitTable(table, tokens, inputs=model.hidden_size, outputs=model.vocab_size)
        return split, self._joined(model.head, head)

    def kv_scales(self, attention: str) -> tuple[float, float]:
        """The fp8 cache's key and value scales, under any name that checkpoints use."""
        scales = []
        for kind in "kv":
            names = (f"{attention}.{pattern.format(kind)}" for pattern in _KV_SCALE_NAMES)
            found = [self._scale(name) for name in names if name in self._checkpoint.names]
            self._expect_zeros(f"{attention}.{kind}_zero_point")
            scales.append(found[0] if found and self._plan.kv_cache_dtype.uses_fp8 else 1.0)
        self.cache_scales.append((scales[0], scales[1]))
        return self.cache_scales[-1]

    def _packed(self, *layers: LinearSpec) -> PackedWeight:
        return self._counted(self._runtime.linear.pack([self._weight(each) for each in layers]))

    def _joined(self, layer: LinearSpec, part: PackedWeight) -> PackedWeight:
        """Binding it gives every rank the layer's whole result."""
        sharding = self._plan.sharding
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
        name, shape = tensor_name or f"{layer.name}.weight", (layer.outputs, layer.inputs)
        sharding = self._plan.sharding
        rows, columns = (slice(each.start, each.stop) for each in sharding.cut(layer))
        bias = self._read(f"{layer.name}.bias", shape[:1])[rows].float() if layer.bias else None
        self._advance((rows.stop - rows.start) * (columns.stop - columns.start))
        if sharding.sums_exactly(layer):
            columns = slice(None)  # its op cuts it, since a scale made at load needs the whole row
        elif sharding.rank and sharding.sums(layer):
            bias = None  # the sum must have it once
        scheme = self._plan.quantization.scheme(layer.name)
        stored = None if scheme is None or scheme.at_load else DType.INT8
        values = self._read(name, shape, stored)[rows, columns]
        if scheme is None:
            return Weight(values=values.to(torch_dtype(self._plan.dtype)), bias=bias)
        if scheme.at_load:
            return Weight(values=values, bias=bias, quantize=True)
        self._expect_zeros(f"{layer.name}.weight_zero_point")
        return Weight(
            values=values,
            bias=bias,
            scale=self._channel_scales(f"{layer.name}.weight_scale", layer.outputs)[rows],
            inputs=self._input_quantization(layer.name, scheme),
        )

    def _input_quantization(self, layer: str, scheme: W8A8) -> InputQuantization:
        if scheme.dynamic:
            return InputQuantization(symmetric=scheme.symmetric)
        zero_point = 0
        if scheme.symmetric:
            self._expect_zeros(f"{layer}.input_zero_point")
        else:
            zero_point = int(self._number(f"{layer}.input_zero_point", DType.INT8))
        scale = self._scale(f"{layer}.input_scale")
        return InputQuantization(scale=scale, zero_point=zero_point, symmetric=scheme.symmetric)

    def _channel_scales(self, name: str, outputs: int) -> Tensor:
        stored = self._fetch(name, (outputs, 1), DType.FLOAT32)
        if stored.numel() != 1 and tuple(stored.shape) not in ((outputs,), (outputs, 1)):
            raise _misshapen(name, stored, (outputs, 1))
        scales = stored.float().reshape(-1).expand(outputs).contiguous()
        if not scales.isfinite().all():
            raise HexinferError(f"The tensor {name} is not finite. Quantise the model again.")
        return scales

    def _scale(self, name: str) -> float:
        scale = self._number(name, DType.FLOAT32)
        if not 0 < scale < math.inf:
            raise HexinferError(f"The scale {name} is {scale}. Calibrate the model again.")
        return scale

    def _number(self, name: str, dtype: DType) -> float:
        stored = self._fetch(name, (1,), dtype)
        if stored.numel() != 1:
            raise _misshapen(name, stored, (1,))
        return float(stored.float().item())

    def _expect_zeros(self, name: str) -> None:
        if name in self._checkpoint.names and self._fetch(name, (1,), DType.INT8).float().any():
            raise HexinferError(
                f"The tensor {name} is not zero, and config.json declares a symmetric scheme. "
                "Quantise the model again."
            )

    def _read(self, name: str, shape: tuple[int, ...], dtype: DType | None = None) -> Tensor:
        tensor = self._fetch(name, shape, dtype or self._plan.dtype)
        if tuple(tensor.shape) != shape:
            raise _misshapen(name, tensor, shape)
        if dtype_name(tensor) not in ((dtype,) if dtype else MODEL_DTYPES):
            raise HexinferError(
                f"The tensor {name} is {dtype_name(tensor)}, and config.json implies "
                f"{dtype or 'a float type'}. Check its quantization_config."
            )
        return tensor

    def _fetch(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        self._unread.discard(name)
        return self._checkpoint.read(name, shape, dtype)

    def _own(self, tensor: Tensor, dtype: DType) -> Tensor:
        owned = self._runtime.device.zeros(tensor.shape, dtype).copy_(tensor)
        self.nbytes += owned.nbytes
        return owned

    def _counted(self, weight: PackedWeight) -> PackedWeight:
        self.nbytes += weight.nbytes
        return weight


def _misshapen(name: str, tensor: Tensor, shape: tuple[int, ...]) -> HexinferError:
    return HexinferError(
        f"The tensor {name} has shape {list(tensor.shape)}, and config.json implies {list(shape)}. "
        "Use the config that belongs to these weights."
    )
