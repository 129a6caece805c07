"""Adapters with one fault each, under the suite. `test_broken_adapters.py` runs this file."""

import contextlib

import attrs
import torch

from hexinfer.adapters.reference.attention import ReferenceAttention
from hexinfer.adapters.reference.command import HostCommand
from hexinfer.adapters.reference.ops.embed import ReferenceEmbed
from hexinfer.adapters.reference.ops.int8_sums import ReferenceInt8Sums
from hexinfer.adapters.reference.ops.linear import ReferenceLinear
from hexinfer.adapters.reference.ops.sample import ReferenceSample
from hexinfer.adapters.shared.torch_device import Loop, TorchDevice
from hexinfer.domain import REFERENCE_BACKEND, HexinferError, KVDType, Layout, Platform
from hexinfer.ports import Kernels
from hexinfer.testing import AdapterContract
from support.adapters import FakeAdapter


def suite(backend=REFERENCE_BACKEND, *, attention=None, **kernels):
    sums = "int8_sums" in kernels
    platform = Platform(name="broken", backends=(backend,), host_memory=True, int8_sums=sums)
    attention = {backend.name: attention} if attention else {}

    class Suite(AdapterContract):
        adapter = FakeAdapter(platform, lambda: Kernels(attention=attention, **kernels))
        kv_dtypes = ("float32", "fp8_e4m3")

    return Suite


def then(command, afterwards):
    return Loop((command, HostCommand(afterwards)))


class ChangesTheCache(ReferenceAttention):
    """Store and attend agree with each other, so that only an oracle can tell."""

    def __init__(self, change):
        self.change = change

    def store(self, qkv, spec, batch, cache, **others):
        return super().store(qkv, spec, batch, self.change(cache), **others)

    def attend(self, queries, spec, batch, cache, out):
        return super().attend(queries, spec, batch, self.change(cache), out)


def as_nhd(cache):
    planes = {
        name: plane.as_strided(plane.shape, torch.empty(plane.shape).stride())
        for name, plane in cache.planes.items()
    }
    return attrs.evolve(cache, planes=planes)


class ReadsUnusedSlots(ReferenceAttention):
    """It masks a block's tail by multiplying with 0."""

    def attend(self, queries, spec, batch, cache, out):
        def add_the_tail(shape):
            if shape.tokens:
                block = batch.block_tables[0, (batch.lengths[0] - 1) // 16]
                out[0] += 0 * cache.planes["value"][block].float().sum()

        return then(super().attend(queries, spec, batch, cache, out), add_the_tail)


class IgnoresTheWindow(ReferenceAttention):
    def attend(self, queries, spec, *others):
        return super().attend(queries, attrs.evolve(spec, window=None), *others)


class RecordsBlockTables(ReferenceAttention):
    def attend(self, queries, spec, batch, cache, out):
        tables = batch.block_tables.clone()
        command = super().attend(
            queries, spec, attrs.evolve(batch, block_tables=tables), cache, out
        )
        return Captured(command, batch.block_tables, tables)


@attrs.frozen
class Captured:
    """Right when run alone. `StaleGraphs` runs it as it was at the first step."""

    command: object
    live: torch.Tensor
    recorded: torch.Tensor

    def run(self, shape):
        self.recorded.copy_(self.live)
        self.command.run(shape)


class StaleGraphs(TorchDevice):
    def compile(self, commands):
        eager = Loop(commands)
        graph = Loop([each.command if isinstance(each, Captured) else each for each in commands])
        captured = set()

        def run(shape):
            with contextlib.suppress(HexinferError):  # a graph cannot raise
                (graph if shape in captured else eager).run(shape)
            captured.add(shape)

        return HostCommand(run)


class WritesPastTheEnd(ReferenceEmbed):
    def bind(self, tokens, table, out):
        def one_more_column(shape):
            if shape.tokens:
                out.as_strided((shape.tokens, out.shape[1] + 1), out.stride())[-1, -1] = 0

        return then(super().bind(tokens, table, out), one_more_column)


class SharesOneInputScale(ReferenceLinear):
    def pack(self, parts):
        return super().pack([attrs.evolve(part, inputs=parts[0].inputs) for part in parts])


class StaticInt8(ReferenceLinear):
    """Its own arithmetic for one int8 layer with a static input scale."""

    def __init__(self, rounded=torch.round, summed=lambda products: products.sum(-1)):
        super().__init__("cpu")
        vars(self).update(rounded=rounded, summed=summed)

    def bind(self, x, weight, out, **others):
        command, part = super().bind(x, weight, out, **others), weight.layers[0].weight
        if part.inputs.scale is None or len(weight.layers) > 1 or part.bias is not None:
            return command

        def recompute(shape):
            zero_point = part.inputs.zero_point
            whole = (self.rounded(x / part.inputs.scale) + zero_point).clamp(-128, 127) - zero_point
            sums = self.summed(whole[:, None].long() * part.values.long())
            out.copy_(sums * part.inputs.scale * part.scale)

        return then(command, recompute)


def in_16_bit_pairs(products):
    """As AVX2's multiply-add does, with inputs made unsigned: twice as large."""
    padded = torch.nn.functional.pad(products, (0, products.shape[-1] % 2))
    return (2 * padded.unflatten(-1, (-1, 2)).sum(-1)).clamp(-32768, 32767).sum(-1) // 2


def in_float32(products):
    return torch.from_numpy(products.float().numpy().cumsum(-1))[..., -1]


class SeesOneSharesExtremes(ReferenceInt8Sums):
    def sums(self, x, weight, extremes, out):
        return super().sums(x, weight, extremes[:, :2], out)

    def finish(self, sums, weight, extremes, out, **others):
        return super().finish(sums, weight, extremes[:, :2], out, **others)


class SamplesPadding(ReferenceSample):
    def bind(self, logits, settings, results, *, vocabulary):
        return super().bind(logits, settings, results, vocabulary=max(vocabulary, logits.shape[1]))


class IgnoresMinP(ReferenceSample):
    def bind(self, logits, settings, results, *, vocabulary):
        changed = attrs.evolve(settings, min_p=torch.zeros_like(settings.min_p))
        return super().bind(logits, changed, results, vocabulary=vocabulary)


Sound = suite(
    linear=StaticInt8(), attention=RecordsBlockTables(), int8_sums=ReferenceInt8Sums("cpu")
)
IgnoresTheLayout = suite(attention=ChangesTheCache(as_nhd))
DropsAKVScale = suite(attention=ChangesTheCache(lambda cache: attrs.evolve(cache, value_scale=1)))
DropsAnInputScale = suite(linear=SharesOneInputScale("cpu"))
Overruns = suite(embed=WritesPastTheEnd())
Saturates = suite(linear=StaticInt8(summed=in_16_bit_pairs))
SumsInFloat = suite(linear=StaticInt8(summed=in_float32))
RoundsHalfUp = suite(linear=StaticInt8(rounded=lambda x: (x + 0.5).floor()))
ScalesByOneShare = suite(int8_sums=SeesOneSharesExtremes("cpu"))
ReplaysStaleTables = suite(attention=RecordsBlockTables(), device=StaleGraphs())
LetsNaNIn = suite(attention=ReadsUnusedSlots())
SeesPastTheWindow = suite(attention=IgnoresTheWindow())
PicksPadding = suite(sample=SamplesPadding())
SkipsACut = suite(sample=IgnoresMinP())
TakesAnUndeclaredLayout = suite(attrs.evolve(REFERENCE_BACKEND, layouts=(Layout.NHD,)))
TakesAnUndeclaredDtype = suite(attrs.evolve(REFERENCE_BACKEND, kv_dtypes=(KVDType.FLOAT32,)))
