"""The gated MLP."""

from collections.abc import Callable

from ..config import Config
from ..graph.builder import Gate, Scope, Value, gelu_tanh, silu

Activation = Callable[[Value], Gate]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": silu,
    "swish": silu,
    "gelu_pytorch_tanh": gelu_tanh,
    "gelu_new": gelu_tanh,
}


def activation(config: Config, key: str = "hidden_act") -> Activation:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, "silu")]


def gated_mlp(scope: Scope, x: Value, inner: int, act: Activation, *, bias: bool = False) -> Value:
    gate, up = (scope.linear(name, x, inner, bias=bias) for name in ("gate_proj", "up_proj"))
    return scope.linear("down_proj", act(gate) * up, x.width, bias=bias)
