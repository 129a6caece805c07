"""The contracts of the ops of models that keep no cache."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...domain import AttentionSpec
from ...ports import (
    ACTIVATE,
    LAYER_NORM,
    MEAN_POOL,
    ROPE,
    VARLEN_ATTENTION,
    Activation,
    LayerNorm,
    StepShape,
)
from ..harness.harness import EPS32, Harness, assert_close
from ..harness.variants import Axis, over
from ..oracles.linear import normed
from .refusals import refuses

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.GELU: lambda x: x * (x / -math.sqrt(2)).erfc() / 2,
    Activation.GELU_TANH: lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    Activation.RELU: lambda x: x.clamp(min=0),
    Activation.RELU2: lambda x: x.clamp(min=0) ** 2,
    Activation.TANH: torch.tanh,
}
# The heads, whether they are causal, and the sequences' lengths.
_Attention = tuple[AttentionSpec, bool, tuple[int, ...]]
_ATTENTIONS: dict[str, _Attention] = {
    "small_heads": (AttentionSpec(2, 2, 32), False, (1, 64, 0, 17, 33)),
    "heads_of_72": (AttentionSpec(1, 1, 72, scale=0.2), False, (3, 270)),
    "causal_and_grouped": (AttentionSpec(2, 1, 10), True, (260, 1, 37)),
}


def _attended(qkv: Tensor, spec: AttentionSpec, *, causal: bool) -> Tensor:
    heads = qkv.double().unflatten(1, (-1, spec.head_size)).transpose(0, 1)
    q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads])
    own = torch.arange(spec.heads) // (spec.heads // spec.kv_heads)
    scores = q @ k[own].mT * spec.scale
    if causal:
        scores += torch.full_like(scores, -math.inf).triu(1)
    mixed: Tensor = scores.softmax(-1) @ v[own]
    return mixed.transpose(0, 1).flatten(1)


class EncoderContract:
    @over(Axis.DTYPES, {"apart": 5, "in_place": 392}, spread=True)
    def test_layer_norm_matches_float64(self, harness: Harness, case: int) -> None:
        x = harness.empty(4, case, strided=True)
        out = x if case > 5 else harness.empty(4, case)
        weight, bias = harness.between(0.5, 1.5, case), harness.between(-1, 1, case)
        norm, bind = (
            LayerNorm(harness.put(weight), harness.put(bias), 0.25),
            harness.runtime[LAYER_NORM].bind,
        )
        command = bind(x, norm, out)
        for rows in (3, 0):
            # A mean so far from 0 that a variance from the raw squares would be lost.
            x[:rows] = given = harness.normal(rows, case) + 100
            harness.run(command, StepShape(rows), [out[:rows]])
            exact = torch.layer_norm(given.double(), [case], weight.double(), bias.double(), 0.25)
            assert_close("out", out[:rows], exact, harness.eps * exact.abs() + 400 * EPS32)
        refuses(
            {
                "a short bias": lambda: bind(x, LayerNorm(norm.weight, norm.bias[1:], 1), out),
                "more rows than x has": lambda: command.run(StepShape(5)),
            }
        )

    @over(Axis.DTYPES, {each.name.lower(): each for each in Activation}, spread=True)
    def test_an_activation_matches_float64(self, harness: Harness, case: Activation) -> None:
        given = torch.linspace(-12, 12, 2 * 1100).view(2, -1).to(harness.activations)
        x, bind = harness.put(given, strided=True), harness.runtime[ACTIVATE].bind
        out = x if case % 2 else harness.empty(2, 1100)
        command = bind(x, case, out)
        harness.run(command, StepShape(0))
        harness.run(command, StepShape(2), [out])
        exact = _ACTIVATIONS[case](given.double())
        assert_close("out", out, exact, harness.eps * exact.abs() + 4 * EPS32 * (1 + given.abs()))
        refuses(
            {
                "a narrow x": lambda: bind(x[:, 1:], case, out),
                "more rows than x has": lambda: command.run(StepShape(3)),
            }
        )

    @over(Axis.DTYPES, {"apart": 72, "normed_in_place": 16}, spread=True)
    def test_rope_matches_complex_multiplication(self, harness: Harness, case: int) -> None:
        given, angles = harness.normal(4, 3 * case), harness.between(-3, 3, 9, case // 2)
        x, positions = harness.put(given, strided=True), [8, 0, 3, 3]
        norm, out = (harness.norm(case), x) if case == 16 else (None, harness.empty(*x.shape))
        table, at = harness.put(torch.cat([angles.cos(), angles.sin()], 1)), harness.ints(positions)
        bind = harness.runtime[ROPE].bind
        command = bind(x, table, at, out, norm=norm)
        harness.run(command, StepShape(3), [out[:3]])
        pairs = torch.complex(*normed(given.view(4, 3, case), norm).chunk(2, -1))
        turned = pairs * (1j * angles[positions, None].double()).exp()
        exact = torch.cat([turned.real, turned.imag], -1).flatten(1)[:3]
        assert_close("out", out[:3], exact, harness.eps * exact.abs() + 32 * EPS32)
        refuses(
            {
                "part of a head": lambda: bind(x[:, 2:], table, at, out[:, 2:]),
                "more rows than x has": lambda: command.run(StepShape(5)),
            }
        )

    @over(Axis.DTYPES, _ATTENTIONS, spread=True)
    def test_varlen_attention_matches_float64(self, harness: Harness, case: _Attention) -> None:
        spec, causal, lengths = case
        widths = [heads * spec.head_size for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        tokens, bind = sum(lengths), harness.runtime[VARLEN_ATTENTION].bind
        qkv, out = harness.empty(tokens + 2, sum(widths)), harness.empty(tokens + 2, widths[0])
        qkv[:tokens] = given = harness.normal(tokens, sum(widths))
        q, k, v = qkv.split(widths, 1)
        starts = harness.ints([0, *itertools.accumulate(lengths)])
        command = bind((q, k, v), spec, starts, out, causal=causal)
        harness.run(command, StepShape(0))
        harness.run(command, StepShape(tokens, len(lengths)), [out[:tokens]])
        exact = torch.cat([_attended(each, spec, causal=causal) for each in given.split(lengths)])
        assert_close("out", out[:tokens], exact, 4 * harness.eps + 32 * EPS32)
        windowed = AttentionSpec(spec.heads, spec.kv_heads, spec.head_size, window=4)
        refuses(
            {
                "a narrow k": lambda: bind((q, k[:, 1:], v), spec, starts, out),
                "q as out": lambda: bind((q, k, v), spec, starts, q),
                "a window": lambda: bind((q, k, v), windowed, starts, out),
                "more rows than q has": lambda: command.run(StepShape(tokens + 3, 1)),
                "more sequences than starts": lambda: command.run(StepShape(tokens, len(starts))),
            }
        )

    @over(Axis.DTYPES, {"ragged": 150}, spread=True)
    def test_mean_pool_matches_float64(self, harness: Harness, case: int) -> None:
        given, runs = harness.normal(50, case), [(0, 1), (2, 47), (49, 1)]
        x, out = harness.put(given, strided=True), harness.empty(4, case, strided=True)
        firsts, counts = map(harness.ints, zip(*runs, strict=True))
        command = harness.runtime[MEAN_POOL].bind(x, firsts, counts, out)
        harness.run(command, StepShape(50, 3), [out[:3]])
        exact = torch.stack([given[at : at + count].double().mean(0) for at, count in runs])
        assert_close("out", out[:3], exact, harness.eps * exact.abs() + 4 * EPS32)
        refuses({"more sequences than runs": lambda: command.run(StepShape(50, 4))})
