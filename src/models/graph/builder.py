"""What a `forward` is written with: scopes that name tensors, and symbolic values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import attrs

from ...domain.checks import real_number, whole_number
from ...domain.errors import HexinferError
from ...domain.model.experts import ExpertsSpec
from ...domain.model.latent import LatentSpec
from ...domain.model.spec import AttentionSpec, LinearSpec
from ...ports.ops.activate import Activation
from ...ports.ops.linear import GATED_LINEAR, GEGLU, GatedLinearOp
from ...ports.ops.name import OpName
from ..loading.interleaved_experts import InterleavedExperts
from ..loading.stored_experts import ExpertNames, StoredExperts
from ..rope.tables import QueryScale, Rope
from .node import Node
from .nodes.attention import Attention, SharedAttention, lineage
from .nodes.embedding import Embedding, Lookup
from .nodes.encoder import Input, Table
from .nodes.experts import Experts
from .nodes.latent import LatentAttention
from .nodes.linear import GatedLinear, Head, Linear
from .nodes.rows import Activate, GeluProduct, LayerNorm, RMSNorm, Scale


@attrs.define
class Trace:
    """What a `forward` leaves behind."""

    nodes: list[Node] = attrs.Factory(list)
    unused: list[str] = attrs.Factory(list)
    renames: list[tuple[str, str]] = attrs.Factory(list)
    overflows_float16: bool = False
    predictor: Callable[[Scope], Value] | None = None

    def add(self, node: Node) -> Value:
        self.nodes.append(node)
        return Value(self, node)


@attrs.frozen(eq=False)
class Value:
    """[tokens, width]. Values add to each other, and multiply and divide by numbers."""

    trace: Trace
    node: Node

    @property
    def width(self) -> int:
        return self.node.width

    def __add__(self, other: Value) -> Value:
        if _value(other, "What is added to a value").width != self.width:
            raise HexinferError(f"Values of widths {self.width} and {other.width} do not add.")
        return self.trace.add(Scale(width=self.width, inputs=[other.node], residual=self.node))

    def __mul__(self, factor: float | Gate) -> Value:
        if isinstance(factor, Gate):
            return factor * self
        if real_number("A value's factor", factor, -math.inf) == 1:
            return self
        return self.trace.add(Scale(width=self.width, inputs=[self.node], factor=factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Value:
        return self * (1 / divisor)


@attrs.frozen(eq=False)
class Gate:
    """A linear layer's activation, which multiplies another layer of the same input.

    A GELU can also multiply a value that is no linear layer.
    """

    _op: OpName[GatedLinearOp]
    _gate: Value

    def __mul__(self, value: Value) -> Value:
        gate, up = self._gate.node, _value(value, "What a gate multiplies").node
        if self._op == GEGLU and not isinstance(up, Linear) and gate.width == up.width:
            return value.trace.add(GeluProduct(width=up.width, inputs=[gate, up]))
        both = isinstance(gate, Linear) and isinstance(up, Linear)
        if not both or (gate.inputs, gate.width) != (up.inputs, up.width):
            raise HexinferError(
                "A gate and what it gates must be linear layers of one input and size."
            )
        (gate_spec,), (up_spec,) = gate.linears, up.linears
        return value.trace.add(
            GatedLinear(
                width=up.width, inputs=[*up.inputs], op=self._op, gate=gate_spec, up=up_spec
            )
        )


def silu(x: Value) -> Gate:
    return Gate(GATED_LINEAR, x)


def gelu_tanh(x: Value) -> Gate:
    return Gate(GEGLU, x)


def activate(x: Value, activation: Activation) -> Value:
    """For an MLP with no gate."""
    return x.trace.add(Activate(width=x.width, inputs=[x.node], activation=activation))


def softcap(x: Value, cap: float | None) -> Value:
    """`cap * tanh(x / cap)`, or `x` if there is no cap."""
    if cap is None:
        return x
    real_number("A soft cap", cap, 0, above=True)
    return x.trace.add(Scale(width=x.width, inputs=[x.node], softcap=cap))


@attrs.frozen(eq=False)
class Scope:
    """A module of the checkpoint: `layer / "mlp"` holds the tensors `model.layers.0.mlp.*`."""

    _trace: Trace
    path: str

    def __truediv__(self, name: str | int) -> Scope:
        return Scope(self._trace, self._name(name))

    def layers(self, count: int, name: str = "layers") -> list[Scope]:
        return [self / name / index for index in range(count)]

    def beside(self, name: str) -> Scope:
        """A module at the top of the checkpoint."""
        return Scope(self._trace, name)

    def also_stored_as(self, path: str) -> None:
        """Some checkpoints have its tensors under that path."""
        ours = f"{self.path}."
        self._trace.renames += [(f"{path}.", ours), (ours, ours)]

    def skip(self) -> None:
        """Its tensors are of no use to the model, and need no warning."""
        self._trace.unused.append(f"{self.path}.")

    def overflows_float16(self) -> None:
        """The model's activations do. A device that has no bfloat16 then runs it in float32."""
        self._trace.overflows_float16 = True

    def predicts_with(self, forward: Callable[[Scope], Value]) -> None:
        """The model's MTP layer, which is traced only if it is to draft tokens."""
        self._trace.predictor = forward

    def embedding(self, name: str, vocabulary: int, width: int, *, scale: float = 1) -> Value:
        """Embeddings that a prompt brings take the place of the scaled ones."""
        node = Embedding(name=self._name(name), vocabulary=vocabulary, width=width, scale=scale)
        return self._trace.add(node)

    def embeddings(
        self, name: str, vocabulary: int, widths: Sequence[int], *, scale: float = 1
    ) -> list[Value]:
        """Further embeddings of the tokens, which are stored side by side in one table."""
        table = LinearSpec(self._name(name), vocabulary, sum(widths))
        others = [Node(width=width) for width in widths[1:]]
        first = self._trace.add(Lookup(width=widths[0], table=table, scale=scale, others=others))
        return [first, *(Value(self._trace, node) for node in others)]

    def scaled(self, name: str, x: Value) -> Value:
        """Times the one number in the tensor of that name."""
        return self._trace.add(Scale(width=x.width, inputs=[x.node], learnt=self._name(name)))

    def linear(self, name: str, x: Value, outputs: int, *, bias: bool = False) -> Value:
        inputs = _value(x, f"The input of {self._name(name)}").width
        return self._linear(x, LinearSpec(self._name(name), outputs, inputs, bias))

    def stacked_linear(
        self, name: str, x: Value, outputs: Sequence[int], *, bias: bool = False, runs: int = 1
    ) -> list[Value]:
        """Layers that are stored as one tensor, one above the other.

        With `runs`, the tensor is that many such stacks, each of an equal share of every layer.
        """
        layer = partial(LinearSpec, self._name(name), inputs=x.width, bias=bias, runs=runs)
        firsts = itertools.accumulate(outputs[:-1], initial=0)
        return [
            self._linear(x, layer(rows, stacked=(first, sum(outputs))))
            for first, rows in zip(firsts, outputs, strict=True)
        ]

    def rms_norm(
        self, name: str, x: Value, eps: float, *, offset: float = 0, head_size: int | None = None
    ) -> Value:
        """Times `offset + weight`. With `head_size`, it norms each head of attention's q or k."""
        node = RMSNorm(
            name=self._name(name),
            inputs=[x.node],
            width=x.width,
            size=head_size or x.width,
            eps=eps,
            offset=offset,
        )
        return self._trace.add(node)

    def layer_norm(self, name: str, x: Value, eps: float) -> Value:
        """With a weight and a bias."""
        node = LayerNorm(name=self._name(name), inputs=[x.node], width=x.width, eps=eps)
        return self._trace.add(node)

    def given(self, name: str, width: int) -> Value:
        """In an encoder, the floats that its caller gives under that name."""
        return self._trace.add(Input(name=name, width=width))

    def table(self, name: str, rows: int, width: int, *, by: str) -> Value:
        """In an encoder, a table's rows at the indices that its caller gives as `by`."""
        table = LinearSpec(self._name(name), rows, width)
        return self._trace.add(Table(width=width, table=table, by=by))

    def attend(
        self,
        q: Value,
        k: Value,
        v: Value,
        rope: Rope,
        *,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        query_scale: QueryScale | None = None,
        sinks: bool = False,
        value_eps: float | None = None,
    ) -> Value:
        """Rotates q and k, caches k and v, and attends causally. Heads have the rope's size.

        The three come from linear layers of one input, in this order, and may have been normed.
        With `sinks`, the scope's tensor of that name has a score for each head. With `value_eps`,
        each head of v is normed, with no weights.
        """
        size = rope.head_size
        if k.width != v.width or k.width % size or q.width % k.width:
            raise HexinferError(
                f"{self.path} has q, k and v of {q.width}, {k.width} and {v.width}. k and v must "
                f"be equal, divide q, and hold whole heads of the rope's size, {size}."
            )
        if window is not None:
            whole_number(f"The window of {self.path}", window, 1)
        if softcap is not None:
            real_number("A soft cap", softcap, 0, above=True)
        spec = AttentionSpec(
            q.width // size, k.width // size, size, window, softcap=softcap, sinks=sinks
        )
        for heads in (q, k) if rope.head_order else ():
            load_heads_in_order(heads, rope.head_order)
        (queries, query_norm), (keys, key_norm) = (before_head_norm(x.node, size) for x in (q, k))
        node = Attention(
            name=self.path,
            inputs=[queries, keys, v.node],
            width=q.width,
            spec=spec if scale is None else attrs.evolve(spec, scale=scale),
            rope=rope,
            query_norm=query_norm,
            key_norm=key_norm,
            query_scale=query_scale,
            value_eps=value_eps,
        )
        return self._trace.add(node)

    def attend_shared(self, q: Value, attended: Value) -> Value:
        """Attends over the keys and values of the `attend` that gave `attended`, and as it does."""
        source = attended.node
        if not isinstance(source, Attention) or (
            source.spec.sinks or source.query_scale or source.rope.head_order
        ):
            raise HexinferError(
                f"{self.path} can share only the result of an `attend` that has no sinks, no "
                "scale on its queries, and a rope that turns whole heads, half with half."
            )
        queries, norm = before_head_norm(q.node, source.spec.head_size)
        if not isinstance(queries, Linear) or q.width != source.width:
            raise HexinferError(f"q of {self.path} must be a linear layer of {source.width}.")
        queries.spare = 2 * source.spec.kv_heads * source.spec.head_size
        return self._trace.add(
            SharedAttention(
                name=self.path, inputs=[queries], width=q.width, source=source, query_norm=norm
            )
        )

    def attend_latent(
        self,
        q: Value,
        compressed: Value,
        spec: LatentSpec,
        rope: Rope,
        eps: float,
        indexer: Sequence[Value] = (),
    ) -> Value:
        """MLA, with the scope's `kv_a_layernorm` and `kv_b_proj`.

        `indexer` has a sparse model's queries, key and head weights. Its `k_norm` norms the key.
        """
        inputs = [each.node for each in (q, compressed, *indexer)]
        width = spec.heads * spec.value_size
        return self._trace.add(
            LatentAttention(
                name=self.path, inputs=inputs, width=width, spec=spec, rope=rope, eps=eps
            )
        )

    def experts(self, x: Value, spec: ExpertsSpec, names: ExpertNames | None = None) -> Value:
        """By default it routes by the scope's `gate`, to its `experts`."""
        storage = InterleavedExperts if spec.clamp else StoredExperts
        stored = storage(self.path, spec, names or ExpertNames())
        return self._trace.add(Experts(inputs=[x.node], width=x.width, stored=stored))

    def head(self, x: Value, vocabulary: int) -> Value:
        """The logits, by `lm_head`. They can be scaled and soft-capped, and nothing else."""
        spec = LinearSpec("lm_head", vocabulary, x.width)
        return self._trace.add(Head(inputs=[x.node], width=vocabulary, spec=spec))

    def _linear(self, x: Value, spec: LinearSpec) -> Value:
        return self._trace.add(Linear(inputs=[x.node], width=spec.outputs, spec=spec))

    def _name(self, name: str | int) -> str:
        return f"{self.path}.{name}"


def _value(x: object, what: str) -> Value:
    if not isinstance(x, Value):
        cure = " Multiply it by the layer that it gates." if isinstance(x, Gate) else ""
        raise HexinferError(f"{what} must be a Value, not {type(x).__name__}.{cure}")
    return x


def load_heads_in_order(heads: Value, order: tuple[int, ...]) -> None:
    """Reorders the outputs of the layer that makes them, and the weights of any norm since."""
    for node in lineage(heads.node):
        if isinstance(node, Linear):
            node.spec = attrs.evolve(node.spec, head_order=order)
        elif isinstance(node, RMSNorm):
            node.head_order = order


def before_head_norm(node: Node, head_size: int) -> tuple[Node, RMSNorm | None]:
    """What rotates the heads takes in a norm of each."""
    if isinstance(node, RMSNorm) and node.size == head_size:
        return node.inputs[0], node
    return node, None
