"""What a hybrid model's `forward` is written with, beside the builder."""

import math
from collections.abc import Sequence

from ...domain.errors import HexinferError
from ...domain.model.recurrent import ConvSpec, ScanSpec
from .builder import Scope, Value
from .node import Node
from .nodes.recurrent import CausalConv, DeltaRule, GatedNorm, MambaScan, SigmoidProduct


def causal_conv(
    scope: Scope, values: Sequence[Value], taps: int, *, bias: bool = False
) -> list[Value]:
    """SiLU of the scope's convolution, over consecutive linear layers of one input."""
    spec = ConvSpec(channels=sum(each.width for each in values), taps=taps, silu=True)
    first, others = values[0], [Node(width=each.width) for each in values[1:]]
    node = CausalConv(
        name=scope.path,
        inputs=[each.node for each in values],
        width=first.width,
        spec=spec,
        bias=bias,
        others=others,
    )
    return [first.trace.add(node), *(Value(first.trace, other) for other in others)]


def gated_conv(
    scope: Scope, x: Value, before: Value, after: Value, taps: int, *, bias: bool = False
) -> Value:
    """`after * conv(before * x)`, with the scope's convolution."""
    inputs = _nodes(scope.path, (x, before, after), [x.width] * 3)
    spec = ConvSpec(channels=x.width, taps=taps)
    return x.trace.add(
        CausalConv(name=scope.path, inputs=inputs, width=x.width, spec=spec, bias=bias)
    )


def delta_rule(
    scope: Scope, q: Value, k: Value, v: Value, dt: Value, beta: Value, spec: ScanSpec
) -> Value:
    """The gated delta rule, with the scope's `A_log` and `dt_bias`. It norms q and k."""
    inputs = _nodes(scope.path, (q, k, v, dt, beta), [*_widths(spec), spec.heads])
    return v.trace.add(DeltaRule(name=scope.path, inputs=inputs, width=v.width, spec=spec))


def mamba_scan(
    scope: Scope,
    x: Value,
    b: Value,
    c: Value,
    dt: Value,
    spec: ScanSpec,
    limits: tuple[float, float] = (0.0, math.inf),
) -> Value:
    """Mamba-2's scan, with the scope's `A_log`, `dt_bias` and `D`. `limits` bound the step."""
    inputs = _nodes(scope.path, (c, b, x, dt), _widths(spec))
    return x.trace.add(
        MambaScan(name=scope.path, inputs=inputs, width=x.width, spec=spec, limits=limits)
    )


def gated_norm(
    scope: Scope, x: Value, gate: Value, size: int, eps: float, *, gate_first: bool = False
) -> Value:
    """`norm(x) * silu(gate)`, with one `weight` for all runs of `size` columns.

    With `gate_first` it is `norm(x * silu(gate))`, and each run has its own, as in Mamba-2.
    """
    inputs = _nodes(scope.path, (x, gate), [x.width] * 2)
    if size < 1 or x.width % size:
        raise HexinferError(f"{scope.path} cannot norm {x.width} columns in runs of {size}.")
    node = GatedNorm(
        name=scope.path, inputs=inputs, width=x.width, size=size, eps=eps, gate_first=gate_first
    )
    return x.trace.add(node)


def sigmoid_gated(x: Value, gate: Value) -> Value:
    """`x * sigmoid(gate)`"""
    inputs = _nodes("A sigmoid gate", (x, gate), [x.width] * 2)
    return x.trace.add(SigmoidProduct(inputs=inputs, width=x.width))


def _widths(spec: ScanSpec) -> list[int]:
    return [spec.key_width, spec.key_width, spec.value_width, spec.heads]


def _nodes(name: str, values: Sequence[Value], widths: list[int]) -> list[Node]:
    if (found := [each.width for each in values]) != widths:
        raise HexinferError(f"{name} takes values of widths {widths}, not {found}.")
    return [each.node for each in values]
