"""Tensor parallelism: which part of a model each rank holds.

A layer that reads the whole hidden state is split by its outputs. The layer after it finds its
inputs spread over the ranks, and has two ways on. It can *sum*: each rank multiplies its own
inputs, and the ranks add up, which is exact in int32 and rounds in floats. Or it can *gather*: the
ranks swap inputs, each computes some of the outputs, and they swap those. Then one rank makes each
sum, as at size 1, so the bits are the same.

Experts always sum, in floats: each rank has a run of every expert's inner channels or, with
expert parallelism, some of the experts whole.
"""

import functools
import math
from typing import NamedTuple

import attrs

from ..decision import Decision
from ..dtypes import DType
from ..errors import HexinferError
from ..model.latent import LatentSpec
from ..model.quantization.schemes import (
    ROTATION_BLOCK,
    UNQUANTIZED,
    Encoded,
    Grouped,
    Quantization,
    rotation_block,
)
from ..model.spec import AttentionSpec, LinearSpec, ModelSpec, Split
from ..platform.declaration import DeviceFacts, Platform
from .footprint import StepLimits

# Shares start on a multiple of the first that fits, which keeps rotation blocks and tiles whole.
_ALIGNMENTS = (ROTATION_BLOCK, 32)


def kv_heads_of(total: int, size: int, rank: int) -> range:
    """The KV heads that a rank holds. Where ranks outnumber them, neighbours hold copies of one."""
    first = rank * total // size
    return range(first, first + max(1, total // size))


def share_of(width: int, size: int, rank: int, head_size: int | None = None) -> range:
    """A rank's whole heads, or else its nearly equal run. No share is longer than rank 0's."""
    if head_size is not None:
        heads = kv_heads_of(width // head_size, size, rank)
        return range(heads.start * head_size, heads.stop * head_size)
    unit = next((each for each in _ALIGNMENTS if width >= size * each), 1)
    return _whole_units(width, size, rank, unit)


@functools.lru_cache(256)  # a large model asks the same for each of 50,000 layers
def _all_shares(width: int, size: int, head_size: int | None) -> tuple[range, ...]:
    return tuple(share_of(width, size, rank, head_size) for rank in range(size))


def _whole_units(width: int, size: int, rank: int, unit: int) -> range:
    units = -(-width // unit)
    start, stop = (min(width, -(-units * edge // size) * unit) for edge in (rank, rank + 1))
    return range(start, stop)


def _keeps_to(run: range, span: int) -> bool:
    """Whether a run's spans, counted from its start, are each within one of the whole row's."""
    return bool(run) and (run.start % span == 0 or run.start // span == run[-1] // span)


class Cut(NamedTuple):
    """The part of a layer's weights that a rank holds."""

    outputs: range
    inputs: range


class ExchangeBytes(NamedTuple):
    """The buffers that a rank's layers share for their exchanges."""

    sent: int
    received: int
    joined: int
    """Gathered inputs, or int32 sums."""
    extremes: int


@attrs.frozen(kw_only=True)
class Sharding:
    size: int = 1
    rank: int = 0
    sums_floats: bool = False
    sums_int8: bool = False
    whole_experts: bool = False
    quantization: Quantization = UNQUANTIZED

    def sums(self, layer: LinearSpec) -> bool:
        """A grouped or tiled layer never does, nor a rotated one whose shares end in a block."""
        if layer.split is None or not layer.split.inputs or layer.split.tiles > 1:
            return False
        if layer.split.expert:
            return True
        if (scheme := self.quantization.scheme(layer.name)) is None:
            return self.sums_floats
        if isinstance(scheme, Grouped):
            return False
        block = rotation_block(layer.inputs) if scheme.at_load else 1
        shares = self.runs(layer.inputs, layer.split.head_size)
        return self.sums_int8 and all(share.start % block == 0 for share in shares)

    def sums_exactly(self, layer: LinearSpec) -> bool:
        expert = layer.split and layer.split.expert
        return not expert and self.sums(layer) and self.quantization.scheme(layer.name) is not None

    def shares(self, layer: LinearSpec) -> tuple[list[range], list[range]]:
        """Every rank's share of the outputs that it computes, and of the inputs that it finds."""
        outputs, inputs = [range(layer.outputs)] * self.size, [range(layer.inputs)] * self.size
        if layer.split is None or self._deals(layer.split.place[1]):
            return outputs, inputs
        if not layer.split.inputs:
            return self._runs_of(layer.outputs, layer.split), inputs
        inputs = self._runs_of(layer.inputs, layer.split)
        return outputs if self.sums(layer) else self.runs(layer.outputs), inputs

    def cut(self, layer: LinearSpec) -> Cut:
        outputs, inputs = (shares[self.rank] for shares in self.shares(layer))
        return Cut(outputs, inputs if self.sums(layer) else range(layer.inputs))

    def experts_of(self, count: int) -> range:
        """Those of a mixture that this rank holds, whole or in part."""
        return _whole_units(count, self.size, self.rank, 1) if self._deals(count) else range(count)

    def part_of(self, model: ModelSpec) -> ModelSpec:
        """The model as this rank sees it: its own heads and weights, and the whole vocabulary."""
        if self.size == 1:
            return model
        linears = tuple(map(self._part, model.linears))
        # The buffers beside the hidden state hold what the layers that are split by outputs write.
        kept = [
            (part.outputs, whole.outputs)
            for part, whole in zip(linears, model.linears, strict=True)
            if not (whole.split and whole.split.inputs)
        ]
        fraction = sum(part for part, _ in kept) / sum(whole for _, whole in kept)
        spread = model.activation_width - model.hidden_size
        return attrs.evolve(
            model,
            attention=tuple(map(self._own_heads, model.attention)),
            states=tuple(
                attrs.evolve(state, pieces=state.pieces // self.size) for state in model.states
            ),
            linears=tuple(layer for layer in linears if layer.outputs),
            head=self._part(model.head),
            activation_width=model.hidden_size + math.ceil(spread * fraction),
        )

    def exchange_bytes(self, model: ModelSpec, limits: StepLimits, dtype: DType) -> ExchangeBytes:
        if self.size == 1:
            return ExchangeBytes(0, 0, 0, 0)
        column = limits.tokens * dtype.size
        sent, joined = limits.samples * len(self.shares(model.head)[0][0]) * DType.FLOAT32.size, 0
        extremes = 0
        for layer in model.linears:
            if self.sums_exactly(layer):
                extremes = limits.tokens * 2 * DType.FLOAT32.size
                joined = max(joined, limits.tokens * layer.outputs * DType.INT32.size)
            elif layer.split and layer.split.inputs and not self.sums(layer):
                sent = max(sent, *(column * len(shares[0]) for shares in self.shares(layer)))
                joined = max(joined, column * layer.inputs)
        sent = max(sent, extremes, column * -(-model.spread_norm_width // self.size))
        joined = max(
            joined, column * model.spread_norm_width, *(column * e.width for e in model.experts)
        )
        return ExchangeBytes(sent, self.size * sent, joined, self.size * extremes)

    def runs(self, width: int, head_size: int | None = None) -> list[range]:
        """Every rank's share of a width."""
        return list(_all_shares(width, self.size, head_size))

    def _deals(self, experts: int) -> bool:
        """Too few to go round are split all the same, as Qwen's one shared expert is."""
        return self.whole_experts and experts >= self.size

    def _runs_of(self, width: int, split: Split) -> list[range]:
        even = self.runs(width, split.head_size)
        scheme = self.quantization.scheme(split.expert) if split.expert else None
        if not isinstance(scheme, Encoded):
            return even
        spans = (scheme.format.group, scheme.format.block)
        blocks = [_whole_units(width, self.size, rank, spans[1]) for rank in range(self.size)]
        for runs in (even, blocks):
            if all(_keeps_to(run, span) for run in runs for span in spans):
                return runs
        whole = "--enable-expert-parallel, or " * (split.place[1] >= self.size)
        raise HexinferError(
            f"{self.size} ranks cannot share the {width} inputs of {split.expert}, which is "
            f"quantised in blocks of {spans[1]}. Run with {whole}a smaller --tensor-parallel-size."
        )

    def _part(self, layer: LinearSpec) -> LinearSpec:
        if layer.split and self._deals(layer.split.place[1]):
            number, count = layer.split.place
            return layer if number in self.experts_of(count) else attrs.evolve(layer, outputs=0)
        outputs, inputs = self.cut(layer)
        return attrs.evolve(layer, outputs=len(outputs), inputs=len(inputs))

    def _own_heads(self, layer: AttentionSpec) -> AttentionSpec:
        own = attrs.evolve(layer, heads=layer.heads // self.size)
        if isinstance(layer, LatentSpec):  # every rank has the one latent
            return own
        return attrs.evolve(own, kv_heads=len(kv_heads_of(layer.kv_heads, self.size, self.rank)))


def choose_sharding(
    model: ModelSpec,
    platform: Platform,
    quantization: Quantization,
    size: int,
    rank: int,
    *,
    whole_experts: bool = False,
) -> Decision[Sharding]:
    if size == 1:
        return Decision(Sharding(), "one device")
    most = max((each.count for each in model.experts), default=0)
    if whole_experts and most < size:
        raise HexinferError(
            f"{model.architecture} has {most or 'no'} experts, and each rank needs one. "
            "Run without --enable-expert-parallel."
        )
    if model.head.split is None or not any(layer.split for layer in model.linears):
        raise HexinferError(
            f"{model.architecture} has layers that cannot be split, such as "
            "shared KV or per-layer embeddings, so it runs on one device. "
            "Run with --tensor-parallel-size 1."
        )
    widest = max(model.attention, key=lambda layer: layer.heads)
    if not _divides(model, size):
        *others, last = (str(each) for each in range(1, widest.heads + 1) if _divides(model, each))
        sizes = f"{', '.join(others)} or {last}" if others else last
        shared = f"{widest.heads} heads and {widest.kv_heads} KV heads"
        if model.state_shares % size:
            shared = "recurrent layers"
        raise HexinferError(
            f"{size} ranks cannot share the model's {shared} evenly. "
            f"Run with --tensor-parallel-size {sizes}."
        )
    # On CPUs every size gives the same bits, and a sum of floats over ranks would not.
    sharding = Sharding(
        size=size,
        rank=rank,
        sums_floats=not platform.host_memory,
        sums_int8="int8_sums" in platform.own_ops,
        whole_experts=whole_experts,
        quantization=quantization,
    )
    reason = "each rank has "
    if sharding.whole_experts:
        reason += f"{len(sharding.experts_of(most))} of the {most} experts, "
    reason += f"{widest.heads // size} of the {widest.heads} heads, and "
    if isinstance(widest, LatentSpec):
        return Decision(sharding, f"{reason}a copy of the latent cache")
    if size > widest.kv_heads:
        return Decision(sharding, f"{reason}a copy of 1 of the {widest.kv_heads} KV heads")
    return Decision(
        sharding, f"{reason}{widest.kv_heads // size} of the {widest.kv_heads} KV heads"
    )


def share_of_host(device: DeviceFacts, ranks: int) -> DeviceFacts:
    """What one of the CPU ranks on a machine may count on."""
    free = device.free_memory
    return attrs.evolve(
        device,
        total_memory=device.total_memory // ranks,
        free_memory=free and free // ranks,
        cores=max(1, device.cores // ranks),
    )


def _divides(model: ModelSpec, size: int) -> bool:
    heads = model.state_shares % size == 0 and all(
        layer.heads % size == 0 and (layer.kv_heads % size == 0 or size % layer.kv_heads == 0)
        for layer in model.attention
    )
    split = (layer for layer in (*model.linears, model.head) if layer.split)
    return heads and all(min(layer.outputs, layer.inputs) >= size for layer in split)
