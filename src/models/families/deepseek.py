"""DeepSeek V2, V3 and V3.2, and Youtu: latent attention, with or without an indexer and experts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import DType
from ...domain.errors import HexinferError
from ...domain.json_fields import Fields
from ...ports import Command, LayerCache, LayerNorm, Norm, PackedWeight, SparseLatentBackend
from ..architecture import Binding, ModelCommands
from ..deepseek_config import DeepseekShape, DeepseekVariant, describe, read_shape
from ..layers.rope import Rope, read_rope
from ..loading.weights import WeightLoader

if TYPE_CHECKING:
    from torch import Tensor

# The norms inside attention do not follow `rms_norm_eps`.
_INNER_EPS = 1e-6
_MOST_PREDICTORS = 16


@attrs.frozen(kw_only=True, eq=False)
class _Attention:
    norm: Norm
    from_hidden: PackedWeight
    from_query_rank: tuple[Norm, PackedWeight] | None
    latent_norm: Norm
    index_norm: LayerNorm | None
    expansion: Tensor
    cache_scale: float
    output: PackedWeight


@attrs.frozen(kw_only=True, eq=False)
class _Mlp:
    norm: Norm
    dense: tuple[PackedWeight, PackedWeight] | None
    """Gate and up, and down. Beside routed experts, these are the shared ones."""
    experts: PackedWeight | None


class _Binder:
    """The buffers that all layers share, and one layer's commands on them."""

    def __init__(self, binding: Binding, shape: DeepseekShape, rope: Rope) -> None:
        self._ops, self._batch, self._spec = binding.runtime, binding.batch, shape.attention
        device, plan = binding.runtime.device, binding.plan
        self._backend = binding.runtime.latent_attention[plan.attention_backend]
        self._kv_dtype = plan.kv_cache_dtype
        self._rope = rope.table(device, plan.max_model_len)
        self.hidden = binding.buffer(shape.hidden)
        self._mixed = binding.buffer(shape.values)
        self._inner = binding.buffer(max(1, *shape.inner))
        self._outputs: dict[str, Tensor] = {}
        self._first = self._fused(binding, shape.from_hidden)
        if shape.query_rank:
            self._second = self._fused(binding, shape.from_query_rank)
        self._queries = self._outputs["q_b_proj" if shape.query_rank else "q_proj"]
        if indexer := shape.attention.indexer:
            self._selected = device.zeros((plan.limits.tokens, indexer.top_k), DType.INT32)

    def _fused(self, binding: Binding, layers: Mapping[str, int]) -> Tensor:
        buffer = binding.buffer(sum(layers.values()))
        self._outputs.update(zip(layers, buffer.split(list(layers.values()), 1), strict=True))
        return buffer

    def attention(self, layer: _Attention, planes: Mapping[str, Tensor]) -> Iterator[Command]:
        linear, backend, outputs = self._ops.linear, self._backend, self._outputs
        spec, queries, mixed, expansion = self._spec, self._queries, self._mixed, layer.expansion
        cache = LayerCache(self._kv_dtype, planes, layer.cache_scale)
        where = (spec, self._batch, cache)

        yield linear.bind(self.hidden, layer.from_hidden, self._first, norm=layer.norm)
        if layer.from_query_rank:
            norm, weight = layer.from_query_rank
            yield linear.bind(outputs["q_a_proj"], weight, self._second, norm=norm)
        compressed = outputs["kv_a_proj_with_mqa"]
        yield backend.store(queries, compressed, *where, rope=self._rope, norm=layer.latent_norm)
        if layer.index_norm is None:
            yield backend.attend(queries, *where, mixed, expansion=expansion)
        elif isinstance(backend, SparseLatentBackend):
            q, k, weights = (outputs[f"indexer.{name}"] for name in ("wq_b", "wk", "weights_proj"))
            selected = self._selected
            yield backend.store_index(q, k, *where, rope=self._rope, norm=layer.index_norm)
            yield backend.select(q, weights, *where, selected)
            yield backend.attend_selected(
                queries, spec, selected, cache, mixed, expansion=expansion
            )
        else:
            raise HexinferError("The backend declares sparse MLA, and is no SparseLatentBackend.")
        yield linear.bind(mixed, layer.output, self.hidden, residual=self.hidden)

    def mlp(self, layer: _Mlp) -> list[Command]:
        ops, hidden = self._ops, self.hidden
        commands = []
        if layer.experts is not None:
            commands.append(ops.experts.bind(hidden, layer.experts, hidden, norm=layer.norm))
        if layer.dense is None:
            return commands
        gate_up, down = layer.dense
        inner = self._inner[:, : down.inputs]
        # The shared experts read the hidden state before the routed ones add to it.
        return [
            ops.gated_linear.bind(hidden, gate_up, inner, norm=layer.norm),
            *commands,
            ops.linear.bind(inner, down, hidden, residual=hidden),
        ]


@attrs.frozen(eq=False)
class _LoadedDeepseek:
    shape: DeepseekShape
    embedding: Tensor | PackedWeight
    layers: list[tuple[_Attention, _Mlp]]
    norm: Norm
    head: PackedWeight
    rope: Rope

    def bind(self, binding: Binding) -> ModelCommands:
        ops, binder = binding.runtime, _Binder(binding, self.shape, self.rope)
        body = [ops.embed.bind(binding.tokens, self.embedding, binder.hidden)]
        for (attention, mlp), planes in zip(self.layers, binding.cache_planes, strict=True):
            body += itertools.chain(binder.attention(attention, planes), binder.mlp(mlp))
        logits, rows = binding.logits, binding.sample_rows
        head = ops.linear.bind(binder.hidden, self.head, logits, norm=self.norm, rows=rows)
        return ModelCommands(body, [head])


class Deepseek:
    def __init__(self, config: Fields, variant: DeepseekVariant) -> None:
        config = Fields({**variant.defaults, **config}, config.source)
        self._shape = read_shape(config, variant)
        self._rope = read_rope(config, self._shape.attention.rotary_size)
        self._eps = config.number("rms_norm_eps", 1e-6)
        self._predictors = min(config.count("num_nextn_predict_layers", 0, low=0), _MOST_PREDICTORS)
        spec = describe(config, variant, self._shape)
        self.spec = attrs.evolve(spec, max_positions=self._rope.max_positions)

    def load(self, weights: WeightLoader) -> _LoadedDeepseek:
        count = len(self.spec.attention)
        # The layers after the last predict tokens further ahead, which decoding does not need.
        weights.skip(*(f"model.layers.{count + extra}." for extra in range(self._predictors)))
        embedding, head = weights.embedding_and_head("model.embed_tokens")
        layers = [(self._attention(weights, at), self._mlp(weights, at)) for at in range(count)]
        norm = weights.norm("model.norm", self.spec.hidden_size, self._eps)
        return _LoadedDeepseek(self._shape, embedding, layers, norm, head, self._rope)

    def _attention(self, weights: WeightLoader, index: int) -> _Attention:
        shape, spec, layer = self._shape, self._shape.attention, f"model.layers.{index}"
        name = f"{layer}.self_attn"
        from_query_rank = index_norm = None
        if shape.query_rank:
            from_query_rank = (
                weights.norm(f"{name}.q_a_layernorm", shape.query_rank, _INNER_EPS),
                weights.linear(*(f"{name}.{each}" for each in shape.from_query_rank)),
            )
        if spec.indexer:
            gain, bias = (
                weights.tensor(
                    f"{name}.indexer.k_norm.{each}", (spec.indexer.head_size,), DType.FLOAT32
                )
                for each in ("weight", "bias")
            )
            index_norm = LayerNorm(gain, bias, _INNER_EPS)
        return _Attention(
            norm=weights.norm(f"{layer}.input_layernorm", shape.hidden, self._eps),
            from_hidden=weights.linear(*(f"{name}.{each}" for each in shape.from_hidden)),
            from_query_rank=from_query_rank,
            latent_norm=weights.norm(f"{name}.kv_a_layernorm", spec.latent_size, _INNER_EPS),
            index_norm=index_norm,
            expansion=weights.tensor(f"{name}.kv_b_proj.weight", spec.expansion_shape),
            cache_scale=weights.kv_scales(name)[0],
            output=weights.linear(f"{name}.o_proj"),
        )

    def _mlp(self, weights: WeightLoader, index: int) -> _Mlp:
        shape, layer, name = self._shape, f"model.layers.{index}", self._shape.mlp(index)
        dense = experts = None
        if shape.inner[index]:
            gate_up = weights.gated_linear(f"{name}.gate_proj", f"{name}.up_proj")
            dense = (gate_up, weights.linear(f"{name}.down_proj"))
        else:
            weights.skip(f"{name}.")  # transformers saves them, empty
        if shape.routed[index] and shape.experts:
            experts = weights.experts(f"{layer}.mlp", shape.experts)
        norm = weights.norm(f"{layer}.post_attention_layernorm", shape.hidden, self._eps)
        return _Mlp(norm=norm, dense=dense, experts=experts)
