"""TurboQuant's attention beside our bfloat16's, in turns, at Llama-3.1-8B's head shapes.

    python benchmarks/cuda_turboquant.py           # each preset, in decode and in prefill
    python benchmarks/cuda_turboquant.py --sweep   # other tiles for turboquant_4bit_nc

The times are one layer's, under graph replay, and include the queries' rotation. The target is
that turboquant_4bit_nc takes no longer than bfloat16 in decode at 64 x 4096.
"""

import argparse
from collections.abc import Mapping

import attrs
import torch
from cuda_attention import LAYERS, PAGE, SPEC, Work, replay_seconds
from triton.runtime import driver

from hexinfer.adapters.cuda import CudaAdapter
from hexinfer.adapters.reference.turboquant import ReferencePackedAttention
from hexinfer.adapters.shared.triton.target import Target
from hexinfer.adapters.shared.triton.tuning import AttentionJob, AttentionTiles, Tuning
from hexinfer.adapters.shared.triton.turboquant import TritonPackedAttention
from hexinfer.domain import KVDType, Layout
from hexinfer.domain.cache.spec import CacheSpec, dense_planes
from hexinfer.domain.cache.turboquant import PRESETS, packed_planes
from hexinfer.ports import (
    AttentionBackend,
    AttentionBatch,
    LayerCache,
    Runtime,
    StepShape,
    allocate_planes,
)
from hexinfer.wiring import open_runtime

# Sequences, context and queries.
DECODE, PREFILL = (64, 4096, 1), (8, 1024, 1024)
SHAPES = (DECODE, (1, 32768, 1), (256, 2048, 1), PREFILL)
# Rows, keys, warps, stages and residents.
SWEEPS = {
    DECODE: (
        (16, 64, 2, 5, 4),
        (16, 64, 2, 3, 4),
        (16, 64, 2, 7, 4),
        (16, 32, 1, 5, 8),
        (16, 32, 2, 5, 6),
        (16, 64, 4, 5, 4),
        (16, 128, 4, 5, 2),
    ),
    PREFILL: ((128, 32, 4, 5), (128, 64, 8, 5), (64, 64, 4, 5), (64, 32, 4, 5)),
}


@attrs.frozen(kw_only=True)
class Trial(Tuning):
    tiles: AttentionTiles

    def decode(self, job: AttentionJob) -> AttentionTiles:
        return self.tiles if self.tiles.rows == 16 else super().decode(job)

    def prefill(self, job: AttentionJob) -> AttentionTiles:
        return self.tiles if self.tiles.rows > 16 else super().prefill(job)


class Case:
    def __init__(self, runtime: Runtime, shape: tuple[int, int, int], dtype: KVDType) -> None:
        (sequences, length, self.queries), where = shape, runtime.device.torch_device
        blocks = sequences * length // PAGE
        planes = CacheSpec((packed_planes if dtype.is_turboquant else dense_planes)(SPEC, dtype))
        self.caches = [
            LayerCache(dtype, allocate_planes(runtime.device, planes, Layout.NHD, blocks, PAGE))
            for _ in range(LAYERS)
        ]
        for plane in (plane for cache in self.caches for plane in cache.planes.values()):
            if plane.dtype == torch.uint8:
                plane.random_(256)
            else:
                plane.copy_(torch.randn(plane.shape, device=where))
                if plane.dtype == torch.float16:
                    plane[..., -1].abs_()
        numbers = torch.arange(sequences, dtype=torch.int32, device=where)
        self.batch = AttentionBatch(
            positions=numbers,
            slots=numbers,
            query_starts=numbers * self.queries,
            query_counts=torch.full_like(numbers, self.queries),
            lengths=torch.full_like(numbers, length),
            block_tables=torch.randperm(blocks, device=where).int().view(sequences, -1),
        )
        self.shape = StepShape(sequences * self.queries, sequences)
        size = (self.shape.tokens, SPEC.heads * SPEC.head_size)
        self.q = torch.randn(size, device=where, dtype=torch.bfloat16)
        self.out = torch.empty_like(self.q)

    def work(self, backend: AttentionBackend) -> Work:
        commands = [backend.attend(self.q, SPEC, self.batch, c, self.out) for c in self.caches]
        if self.caches[0].dtype.is_turboquant:
            commands[0].run(self.shape)
            expected = torch.empty_like(self.q[: self.queries])
            layer = (SPEC, self.batch, self.caches[0])
            reference = ReferencePackedAttention().attend(self.q, *layer, expected)
            reference.run(StepShape(self.queries, 1))
            error = (self.out[: self.queries].float() - expected).norm()
            assert error < 0.01 * expected.float().norm(), "It disagrees with the reference."
        return lambda: [command.run(self.shape) for command in commands]


def report(runtime: Runtime, shape: tuple[int, int, int], works: Mapping[str, Work]) -> None:
    plain = Case(runtime, shape, KVDType.BFLOAT16).work(runtime.attention["triton_attn"])
    seconds = replay_seconds([plain, *works.values()])
    print(f"{'decode' if shape[2] == 1 else 'prefill'}, {shape[0]} x {shape[1]}")
    for name, taken in zip(("bfloat16", *works), seconds, strict=True):
        print(f"  {name}: {taken / LAYERS * 1e6:.1f} us, {taken / seconds[0]:.2f}x", flush=True)


def trial(runtime: Runtime, tiles: AttentionTiles) -> AttentionBackend:
    limits = driver.active.utils.get_device_properties(runtime.device.torch_device.index)
    shared, processors = limits["max_shared_mem"], limits["multiprocessor_count"]
    tuning = Trial(shared_memory=shared, processors=processors, ptx=True, tiles=tiles)
    return TritonPackedAttention(Target(runtime.device, CudaAdapter().probe(), tuning))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true")
    sweep, runtime = parser.parse_args().sweep, open_runtime("cuda")
    print(torch.cuda.get_device_name())
    for shape in SWEEPS if sweep else SHAPES:
        if sweep:
            case = Case(runtime, shape, KVDType.TURBOQUANT_4BIT_NC)
            choices = (AttentionTiles(*each) for each in SWEEPS[shape])
            works = {str(tiles): case.work(trial(runtime, tiles)) for tiles in choices}
        else:
            backend = runtime.attention["turboquant"]
            works = {preset.value: Case(runtime, shape, preset).work(backend) for preset in PRESETS}
        report(runtime, shape, works)


if __name__ == "__main__":
    main()
