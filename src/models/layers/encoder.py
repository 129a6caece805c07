"""What encoders are made of: attention with no cache, an ungated activation, and pooling."""

import attrs

from ...domain.errors import HexinferError
from ...domain.model.spec import AttentionSpec
from ...ports import Activation
from ..config import Config
from ..graph.builder import Value, before_head_norm
from ..graph.nodes.encoder import Pool, Rotary, VarlenAttention
from ..rope.tables import Rope

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "relu2": Activation.RELU2,
}


def ungated_activation(config: Config, default: str, key: str = "hidden_act") -> Activation:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, default)]


def rotate(x: Value, head_size: int, rope: Rope | str) -> Value:
    """Rotates each head, half with half. A string names a table that the caller gives.

    `x` may be an `rms_norm` of each head.
    """
    if isinstance(rope, Rope) and (rope.head_order or rope.long):
        raise HexinferError("With no cache, a rope must turn whole heads, and cannot be longrope.")
    heads, norm = before_head_norm(x.node, head_size)
    return x.trace.add(Rotary(inputs=[heads], width=x.width, rope=rope, norm=norm))


def varlen_attention(
    q: Value,
    k: Value,
    v: Value,
    head_size: int,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Value:
    """Each token attends over its whole sequence or, if `causal`, up to itself."""
    if k.width != v.width or k.width % head_size or q.width % k.width:
        raise HexinferError(
            f"q, k and v are {q.width}, {k.width} and {v.width} wide. k and v must be equal, "
            f"divide q, and hold whole heads of {head_size}."
        )
    spec = AttentionSpec(q.width // head_size, k.width // head_size, head_size)
    spec = spec if scale is None else attrs.evolve(spec, scale=scale)
    inputs = [q.node, k.node, v.node]
    return q.trace.add(VarlenAttention(inputs=inputs, width=q.width, spec=spec, causal=causal))


def pool(x: Value) -> Value:
    """A row for each sequence: the mean of the tokens that the caller chooses."""
    return x.trace.add(Pool(inputs=[x.node], width=x.width))
