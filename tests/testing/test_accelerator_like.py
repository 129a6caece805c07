"""The suite on an adapter that behaves as a GPU's may, and so must pass."""

import functools

import attrs

from hexinfer.adapters.reference.attention import ReferenceAttention
from hexinfer.adapters.reference.command import HostCommand, rms_norm
from hexinfer.adapters.reference.ops.linear import ReferenceLinear
from hexinfer.adapters.shared.torch_device import Loop, TorchDevice
from hexinfer.domain import AttentionBackendSpec, DType, KVDType, Layout, Op, Platform
from hexinfer.ports import Kernels, check_attend, check_declared, check_linear, check_store
from hexinfer.testing import AdapterContract
from support.adapters import FakeAdapter

NARROW = AttentionBackendSpec(
    name="narrow",
    dtypes=(DType.FLOAT16, DType.BFLOAT16),
    kv_dtypes=(KVDType.BFLOAT16, KVDType.FP8_E4M3, KVDType.INT8_PER_TOKEN_HEAD),
    layouts=(Layout.HND,),
    max_head_size=256,
)


class QueuedDevice(TorchDevice):
    """A program does nothing until somebody waits for a download."""

    asynchronous = True

    def __init__(self):
        super().__init__()
        self.queue = []

    def compile(self, commands):
        loop = Loop(commands)
        return HostCommand(lambda shape: self.queue.append(functools.partial(loop.run, shape)))

    def mirror(self, rows, columns, dtype):
        mirror = super().mirror(rows, columns, dtype)
        snapshot = mirror.download

        def download():
            while self.queue:
                self.queue.pop(0)()
            return snapshot()

        mirror.download = download
        return mirror


class NormsApart(ReferenceLinear):
    """The norm is a kernel of its own, so its result is rounded to 16 bits."""

    def bind(self, x, weight, out, *, norm=None, **others):
        check_linear(x, weight, out, norm)
        normed = x.clone()
        inner = super().bind(normed, weight, out, **others)

        def run(shape):
            normed.copy_(rms_norm(x.float(), norm))
            inner.run(shape)

        return HostCommand(run)


class NarrowAttention(ReferenceAttention):
    def store(self, qkv, spec, batch, cache, *, rope, **norms):
        check_store(qkv, spec, batch, cache, rope)
        check_declared(NARROW, qkv, spec, cache)
        return super().store(qkv, spec, batch, cache, rope=rope, **norms)

    def attend(self, queries, spec, batch, cache, out):
        check_attend(queries, spec, batch, cache, out)
        check_declared(NARROW, queries, spec, cache)
        scaled = queries.clone()
        inner = super().attend(scaled, attrs.evolve(spec, scale=1.0), batch, cache, out)

        def run(shape):
            scaled.copy_(queries * spec.scale)  # rounded to 16 bits again
            inner.run(shape)

        return HostCommand(run)


def kernels():
    device = QueuedDevice()
    linear = NormsApart(device.torch_device)
    return Kernels(device=device, linear=linear, attention={NARROW.name: NarrowAttention()})


class TestQueuedAnd16Bit(AdapterContract):
    adapter = FakeAdapter(
        Platform(
            name="queued",
            backends=(NARROW,),
            ops=frozenset({Op.LINEAR}),
            float32_activations=False,
            graphs_by_default=True,
        ),
        kernels,
    )
