"""Each layer of every expert as one panel, expert after expert."""

from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from .....domain.errors import HexinferError
from .....ports import Weight
from .....ports.ops.experts import Expert
from ..packing import Panel, in_bands, plain_panels
from ..target import Target


def stack_experts(
    target: Target, count: int, experts: Iterable[Expert], *, quantize: bool
) -> tuple[Panel, ...]:
    """Any gate and up, as one panel if they can be, then down. An order has a row for each."""
    stacks: list[Panel] = []
    orders: dict[int, Tensor] = {}
    for index, expert in enumerate(experts):
        weights = expert.weights(quantize=quantize)
        *wide, down = map(_in_stored_order, weights)
        panels = (
            *plain_panels(target, wide, gated=len(wide) == 2),
            *plain_panels(target, (down,), gated=False),
        )
        stacks = stacks or [_room_for(target, count, panel) for panel in panels]
        if [(p.scheme, p.pairs) for p in panels] != [(p.scheme, p.pairs) for p in stacks]:
            raise HexinferError(f"Expert {index}'s formats differ from those of expert 0.")
        for panel, stack in zip(panels, stacks, strict=True):
            for name, tensor in _by_output(panel).items():
                getattr(stack, name).chunk(count)[index].copy_(tensor)
        for place, weight in enumerate(weights):
            if weight.groups and (order := weight.groups.order) is not None:
                if place not in orders:
                    orders[place] = target.zeros((count, len(order)), torch.int32)
                    orders[place].copy_(torch.arange(len(order)))
                orders[place][index].copy_(order)
    return tuple(map(in_bands, _with_orders(stacks, *map(orders.get, range(len(weights))))))


def _in_stored_order(weight: Weight) -> Weight:
    if weight.groups is None:
        return weight
    return attrs.evolve(weight, groups=attrs.evolve(weight.groups, order=None, fp8_inputs=False))


def _by_output(panel: Panel) -> dict[str, Tensor]:
    held = {"values": panel.values, "scales": panel.scales, "bias": panel.bias}
    return {name: tensor for name, tensor in held.items() if tensor is not None}


def _room_for(target: Target, count: int, like: Panel) -> Panel:
    def room(one: Tensor) -> Tensor:
        return target.zeros((count * len(one), *one.shape[1:]), one.dtype)

    scales, bias = (None if each is None else room(each) for each in (like.scales, like.bias))
    values = room(like.values)
    return Panel(scheme=like.scheme, values=values, scales=scales, bias=bias, pairs=like.pairs)


def _with_orders(stacks: list[Panel], *orders: Tensor | None) -> tuple[Panel, ...]:
    if stacks[0].pairs:
        gate, up, down = orders
        if gate is up if gate is None or up is None else gate.equal(up):
            orders = (gate, down)
        else:
            stacks = [_every_other(stacks[0], 0), _every_other(stacks[0], 1), stacks[1]]
    return tuple(attrs.evolve(s, order=order) for s, order in zip(stacks, orders, strict=True))


def _every_other(stack: Panel, first: int) -> Panel:
    assert stack.scales is not None
    values, scales = (each[first::2].contiguous() for each in (stack.values, stack.scales))
    bias = None if stack.bias is None else stack.bias[first::2].contiguous()
    return Panel(scheme=stack.scheme, values=values, scales=scales, bias=bias, pairs=False)
