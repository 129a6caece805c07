"""The routed mixture-of-experts op."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

import attrs

from ...domain.errors import HexinferError
from ...domain.model.experts import ExpertsSpec
from ..program import Command
from .linear import Norm, PackedWeight, Weight
from .name import OpName

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(eq=False)
class Router:
    """It computes in float32. Its tensors are float32, and may be views of a file on the host."""

    weight: Tensor
    """[experts, width]"""
    bias: Tensor | None = None
    """[experts]. It changes which experts are chosen, and not their weights."""
    logit_bias: Tensor | None = None
    """[experts]. The router has one just when the spec is `biased`."""
    gains: Tensor | None = None
    """[width]. They take the place of the op's norm's weight, for the router alone."""
    scales: Tensor | None = None
    """[experts]: a factor on each one's weight. Only a `scaled_router` has these and `gains`."""

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, self.logit_bias, self.gains, self.scales


@attrs.frozen(eq=False)
class Expert:
    """`down(silu(gate(x)) * up(x))`. Each is a float [outputs, inputs], and may be on the host.

    An adapter that declares grouped or FP8 weights may be given a `Weight` with groups for any.
    One that declares W8A8 may be given int8 with scales, whose inputs are dynamic and symmetric.
    The experts of a layer then have one format for each of the three.
    """

    gate: Tensor | Weight | None
    """None just when the spec has `relu2`."""
    up: Tensor | Weight
    down: Tensor | Weight
    biases: tuple[Tensor, ...] = ()
    """Of the three, as float32 [outputs]. It has them just when the spec is `biased`."""

    def weights(self, *, quantize: bool) -> tuple[Weight, ...]:
        """Any gate, then up and down, as a linear op would be given them."""
        layers = tuple(
            layer if isinstance(layer, Weight) else Weight(values=layer, quantize=quantize)
            for layer in (self.gate, self.up, self.down)
            if layer is not None
        )
        biased = (attrs.evolve(layers[i], bias=bias) for i, bias in enumerate(self.biases))
        return tuple(biased) or layers


@attrs.frozen(eq=False)
class PackedExperts:
    """What every packed mixture has. An adapter adds its tensors, and `nbytes`."""

    spec: ExpertsSpec

    @property
    def inputs(self) -> int:
        return self.spec.width

    @property
    def outputs(self) -> int:
        return self.spec.width


class ExpertsOp(Protocol):
    def pack(
        self,
        spec: ExpertsSpec,
        router: Router,
        experts: Iterable[Expert],
        *,
        quantize: bool = False,
    ) -> PackedWeight:
        """Copies the experts of `spec.held`, of one dtype, one at a time.

        `quantize` does to each of their layers what `Weight.quantize` does.
        """

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        """`out += experts(norm(x))`, as the spec routes and weighs them. `out` may be `x`.

        Only those of `spec.held` add anything. It runs on `shape.tokens` rows. A row that is not
        finite spoils no other.
        """


EXPERTS = OpName[ExpertsOp]("experts")
"""It is never given a spec with a `clamp`, `gelu` or `relu2`."""
CLAMPED_EXPERTS = OpName[ExpertsOp]("clamped_experts")
"""For the specs with a `clamp`, and so with biases."""
GELU_EXPERTS = OpName[ExpertsOp]("gelu_experts")
"""For the specs with `gelu`. It is always given a norm."""
RELU2_EXPERTS = OpName[ExpertsOp]("relu2_experts")
"""For the specs with `relu2`."""


def router_norm(gains: Tensor | None, norm: Norm | None) -> Norm | None:
    """What the router reads its input through, given its gains on the device and the op's norm."""
    if gains is None:
        return norm
    if norm is None:
        raise HexinferError("A router with gains needs the op to be given a norm.")
    return Norm(gains, norm.eps)
