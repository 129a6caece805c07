"""The recurrent ops in float64, over one whole sequence.

Each takes the state before it, and gives every token's result and the state after every token.
"""

import torch
from torch import Tensor

from ...domain.model.recurrent import ConvSpec, ScanSpec
from ...ports.ops.recurrent import ConvWeights, Decay


def causal_conv(
    spec: ConvSpec, weights: ConvWeights, state: Tensor, x: Tensor, *gates: Tensor
) -> tuple[Tensor, Tensor]:
    past = torch.cat(list(state.view(-1, spec.taps - 1, spec.span)), 1)
    line = torch.cat([past, x * gates[0] if gates else x])
    kernels = weights.weight.cpu().double().T[:, None]
    bias = None if weights.bias is None else weights.bias.cpu().double()
    y = torch.nn.functional.conv1d(line.T, kernels, bias, groups=spec.channels).T
    y = y * y.sigmoid() if spec.silu else y
    windows = (line[end - spec.taps + 1 : end] for end in range(spec.taps, len(line) + 1))
    states = [torch.stack(window.split(spec.span, 1)) for window in windows]
    return y * gates[1] if gates else y, torch.stack(states).flatten(2)


def delta_rule(
    spec: ScanSpec, decay: Decay, state: Tensor, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """In the paper's form: `S = decay * (I - beta k k') S + beta k v'`."""
    q, k, v, dt, beta = inputs
    q, k = (_heads(x, spec) for x in (q, k))
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    written = k * beta.sigmoid()[..., None, None]
    kept = _steps(dt, decay)[1] * (torch.eye(spec.key_size) - written @ k.mT)
    y, states = _scan(state, q, kept, written @ v.view(len(v), spec.heads, 1, -1))
    return y / spec.key_size**0.5, states


def mamba_scan(
    spec: ScanSpec, decay: Decay, skip: Tensor, state: Tensor, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    q, k, v, dt = inputs
    step, kept = _steps(dt, decay)
    added = step * _heads(k, spec) @ v.view(len(v), spec.heads, 1, -1)
    y, states = _scan(state, _heads(q, spec), kept * torch.eye(spec.key_size), added)
    return y + v * skip.cpu().repeat_interleave(spec.value_size), states


def _scan(state: Tensor, q: Tensor, kept: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
    states = [state.view(added.shape[1:])]
    for factor, term in zip(kept, added, strict=True):
        states.append(factor @ states[-1] + term)
    after = torch.stack(states[1:])
    return (q.mT @ after).flatten(1), after.flatten(2)


def _heads(x: Tensor, spec: ScanSpec) -> Tensor:
    """[tokens, heads, key_size, 1]"""
    x, sharers = x.view(len(x), spec.key_heads, -1, 1), spec.heads // spec.key_heads
    return x.repeat(1, sharers, 1, 1) if spec.tiled else x.repeat_interleave(sharers, 1)


def _steps(dt: Tensor, decay: Decay) -> tuple[Tensor, Tensor]:
    step = (dt + decay.bias.cpu()).exp().log1p().clamp(*decay.limits)
    return step[..., None, None], (step * decay.rate.cpu()).exp()[..., None, None]
