"""Llama, and the models that differ from it only in settings: Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from ...domain.json_fields import Fields
from ...ports import LayerCache, Norm, PackedWeight
from ..architecture import Binding, ModelCommands
from ..layers.rope import Rope, read_rope
from ..llama_config import LLAMA, LlamaVariant, describe
from ..loading.weights import WeightLoader

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(kw_only=True, eq=False)
class _Layer:
    attention_norm: Norm
    qkv: PackedWeight
    query_norm: Norm | None
    key_norm: Norm | None
    kv_scales: tuple[float, float]
    output: PackedWeight
    mlp_norm: Norm
    gate_up: PackedWeight
    down: PackedWeight


@attrs.frozen(eq=False)
class _LoadedLlama:
    embedding: Tensor | PackedWeight
    layers: list[_Layer]
    norm: Norm
    head: PackedWeight
    rope: Rope

    def bind(self, binding: Binding) -> ModelCommands:
        ops, attention, batch, plan = (
            binding.runtime,
            binding.attention,
            binding.batch,
            binding.plan,
        )
        first = self.layers[0]
        hidden = binding.buffer(first.qkv.inputs)
        qkv = binding.buffer(first.qkv.outputs)
        mixed = binding.buffer(first.output.inputs)
        inner = binding.buffer(first.down.inputs)
        queries = qkv[:, : first.output.inputs]
        rope = self.rope.table(ops.device, plan.max_model_len)

        body = [ops.embed.bind(binding.tokens, self.embedding, hidden)]
        for index, layer in enumerate(self.layers):
            spec = plan.model.attention[index]
            cache = LayerCache(plan.kv_cache_dtype, binding.cache_planes[index], *layer.kv_scales)
            norms = {"query_norm": layer.query_norm, "key_norm": layer.key_norm}
            body += [
                ops.linear.bind(hidden, layer.qkv, qkv, norm=layer.attention_norm),
                attention.store(qkv, spec, batch, cache, rope=rope, **norms),
                attention.attend(queries, spec, batch, cache, mixed),
                ops.linear.bind(mixed, layer.output, hidden, residual=hidden),
                ops.gated_linear.bind(hidden, layer.gate_up, inner, norm=layer.mlp_norm),
                ops.linear.bind(inner, layer.down, hidden, residual=hidden),
            ]
        logits, rows = binding.logits, binding.sample_rows
        head = ops.linear.bind(hidden, self.head, logits, norm=self.norm, rows=rows)
        return ModelCommands(body, [head])


class Llama:
    def __init__(self, config: Fields, variant: LlamaVariant = LLAMA) -> None:
        config = Fields({**variant.defaults, **config}, config.source)
        spec = describe(config, variant)
        self._rope = read_rope(config, spec.attention[0].head_size)
        self._eps = config.number("rms_norm_eps", 1e-6)
        self._qk_norm = variant.qk_norm
        self.spec = attrs.evolve(spec, max_positions=self._rope.max_positions)

    def load(self, weights: WeightLoader) -> _LoadedLlama:
        # The largest tensors go first, while memory is still empty.
        embedding, head = weights.embedding_and_head("model.embed_tokens")
        layers = [self._load_layer(weights, index) for index in range(len(self.spec.attention))]
        norm = weights.norm("model.norm", self.spec.hidden_size, self._eps)
        return _LoadedLlama(embedding, layers, norm, head, self._rope)

    def _load_layer(self, weights: WeightLoader, index: int) -> _Layer:
        layer = f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        hidden, head_size = self.spec.hidden_size, self.spec.attention[index].head_size

        def head_norm(name: str) -> Norm | None:
            return weights.norm(name, head_size, self._eps) if self._qk_norm else None

        return _Layer(
            attention_norm=weights.norm(f"{layer}.input_layernorm", hidden, self._eps),
            qkv=weights.linear(*(f"{attention}.{part}_proj" for part in "qkv")),
            query_norm=head_norm(f"{attention}.q_norm"),
            key_norm=head_norm(f"{attention}.k_norm"),
            kv_scales=weights.kv_scales(attention),
            output=weights.linear(f"{attention}.o_proj"),
            mlp_norm=weights.norm(f"{layer}.post_attention_layernorm", hidden, self._eps),
            gate_up=weights.gated_linear(f"{mlp}.gate_proj", f"{mlp}.up_proj"),
            down=weights.linear(f"{mlp}.down_proj"),
        )
