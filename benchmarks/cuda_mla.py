"""Latent attention and experts at DeepSeek's sizes, beside the GPU's measured bandwidth.

    python benchmarks/cuda_mla.py            # exits with 1 if decode misses its target
    python benchmarks/cuda_mla.py --sweep    # other tiles, for src/adapters/cuda/latent_tuning.py

Each figure is a median of 15 graph replays, over shuffled blocks in caches larger than the L2.
Attention's time is the whole op's: absorbing, attending, merging and expanding.
"""

import argparse
import sys
from collections.abc import Sequence

import attrs
import torch
from cuda_attention import LAYERS, PAGE, Work, replay_seconds
from cuda_model import bandwidth
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from hexinfer.adapters.cuda import CudaAdapter
from hexinfer.adapters.cuda.tuning import choose_tuning
from hexinfer.adapters.reference.runtime import complete
from hexinfer.adapters.shared.triton.mla.tuning import LatentJob, LatentTiles, LatentTuning
from hexinfer.adapters.shared.triton.runtime import triton_kernels
from hexinfer.domain import ExpertsSpec, IndexerSpec, KVDType, LatentSpec
from hexinfer.domain.model.latent import latent_planes
from hexinfer.ports import AttentionBatch, Command, Expert, LayerCache, Router, Runtime, StepShape
from hexinfer.ports.tensors import torch_dtype
from hexinfer.wiring import open_runtime

LITE = LatentSpec(heads=16, latent_size=512, rotary_size=64, key_size=128, value_size=128)
FULL = attrs.evolve(LITE, heads=128)
SPARSE = attrs.evolve(FULL, indexer=IndexerSpec(64, 128, 2048))
EXPERTS = ExpertsSpec(count=64, chosen=6, width=2048, inner=1408)
TARGET = 0.5
# Rows, keys, warps, stages, programs for each processor, and whether the products are turned.
DECODE_TILES = (
    (16, 32, 4, 5, 2, False),
    (16, 32, 4, 5, 4, False),
    (16, 32, 4, 3, 3, False),
    (16, 32, 4, 9, 1, False),
    (16, 16, 2, 5, 4, False),
    (16, 16, 4, 7, 3, False),
    (16, 64, 8, 5, 1, False),
    (16, 64, 4, 3, 1, True),
    (16, 32, 4, 3, 2, True),
)
PREFILL_TILES = (
    (64, 32, 8, 5, 1, False),
    (64, 64, 8, 3, 1, False),
    (32, 32, 4, 3, 1, False),
    (32, 64, 8, 3, 1, True),
)


class Case:
    def __init__(
        self,
        runtime: Runtime,
        spec: LatentSpec,
        sequences: int,
        length: int,
        queries: int = 1,
        dtype: KVDType = KVDType.BFLOAT16,
    ) -> None:
        self.spec, self.shape = spec, StepShape(sequences * queries, sequences)
        self.name = f"{spec.heads} heads, {sequences} x {length}, {dtype}, {queries} new"
        self._where, pages = runtime.device.torch_device, sequences * length // PAGE
        self.caches = [
            LayerCache(
                dtype,
                {
                    plane.name: self._normal(pages, PAGE, 1, plane.width).to(
                        torch_dtype(plane.dtype)
                    )
                    for plane in latent_planes(spec, dtype)
                },
            )
            for _ in range(LAYERS)
        ]
        counts = torch.full((sequences,), queries, dtype=torch.int32, device=self._where)
        starts = counts.cumsum(0, dtype=torch.int32) - queries
        self.batch = AttentionBatch(
            positions=starts,
            slots=starts,
            query_starts=starts,
            query_counts=counts,
            lengths=torch.full_like(counts, length),
            block_tables=torch.randperm(pages, device=self._where).int().view(sequences, -1),
        )
        self.q = self._normal(self.shape.tokens, spec.heads * spec.query_size)
        self.out = self._normal(self.shape.tokens, spec.heads * spec.value_size)
        self.expansion = self._normal(*spec.expansion_shape) * spec.latent_size**-0.5
        self.bytes = sum(plane.nbytes for plane in self.caches[0].planes.values())
        pairs = sequences * queries * (length - (queries - 1) / 2) * spec.heads
        self.flops = 2 * pairs * (spec.head_size + spec.latent_size)

    def dense(self, runtime: Runtime, backend: str = "triton_mla", layers: int = LAYERS) -> Work:
        attend, expansion = runtime.latent_attention[backend].attend, self.expansion
        caches = self.caches[:layers]
        return self._work(
            [
                attend(self.q, self.spec, self.batch, c, self.out, expansion=expansion)
                for c in caches
            ]
        )

    def sparse(self, runtime: Runtime) -> tuple[Work, Work]:
        """Selecting, and attending to what was selected."""
        ops, spec, tokens = runtime.latent_attention["mla_sparse"], self.spec, self.shape.tokens
        heads, size, top_k = attrs.astuple(spec.indexer)
        q, weights = self._normal(tokens, heads * size), self._normal(tokens, heads)
        selected = self.batch.lengths.new_zeros(tokens, top_k)
        select = [ops.select(q, weights, spec, self.batch, c, selected) for c in self.caches]
        attend = [
            ops.attend_selected(self.q, spec, selected, c, self.out, expansion=self.expansion)
            for c in self.caches
        ]
        return self._work(select), self._work(attend)

    def seconds(self, runtime: Runtime) -> float:
        """Of one layer, once its result agrees with the reference's."""
        results = []
        for backend in ("triton_mla", "reference_mla"):
            self.out.fill_(torch.nan)
            self.dense(runtime, backend, layers=1)()
            results.append(self.out.float())
        assert (results[0] - results[1]).norm() < 0.02 * results[1].norm(), "The result is wrong."
        return replay_seconds([self.dense(runtime)])[0] / LAYERS

    def _work(self, commands: Sequence[Command]) -> Work:
        return lambda: [command.run(self.shape) for command in commands]

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self._where, dtype=torch.bfloat16)


def show(name: str, case: Case, runtime: Runtime, limit: float) -> float:
    seconds = case.seconds(runtime)
    rate, flops = case.bytes / seconds, case.flops / seconds
    print(
        f"  {name}: {seconds * 1e6:.1f} us, {rate / 1e12:.2f} TB/s ({rate / limit:.0%}), "
        f"{flops / 1e12:.0f} TFLOP/s",
        flush=True,
    )
    return rate / limit


def show_sparse(runtime: Runtime, *shape: int) -> None:
    case = Case(runtime, SPARSE, *shape)
    select, attend = (1e6 * each / LAYERS for each in replay_seconds(case.sparse(runtime)))
    print(f"  {case.name}: {select:.1f} us and {attend:.1f} us")


def show_experts(runtime: Runtime, spec: ExpertsSpec, batches: Sequence[int], limit: float) -> None:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=runtime.device.torch_device) * shape[-1] ** -0.5

    gate, router = normal(spec.inner, spec.width).bfloat16(), Router(normal(spec.count, spec.width))
    experts, op = [Expert(gate, gate, gate.view(spec.width, -1))] * spec.count, runtime.experts
    x = normal(max(batches), spec.width).bfloat16()
    out = torch.zeros_like(x)
    commands = [op.bind(x, op.pack(spec, router, experts), out) for _ in range(LAYERS)]
    for rows in batches:
        shape = StepShape(rows)
        (seconds,) = replay_seconds([lambda shape=shape: [each.run(shape) for each in commands]])
        chosen = (x[:rows].float() @ router.weight.T).topk(spec.chosen).indices.unique()
        rate = LAYERS * len(chosen) * 3 * gate.nbytes / seconds
        flops = LAYERS * rows * spec.chosen * 6 * gate.numel() / seconds
        print(
            f"  {rows} tokens: {seconds / LAYERS * 1e6:.1f} us, {rate / 1e12:.2f} TB/s of chosen "
            f"experts ({rate / limit:.0%}), {flops / 1e12:.0f} TFLOP/s"
        )


@attrs.frozen
class OneChoice(LatentTuning):
    tiles: LatentTiles

    def decode(self, job: LatentJob) -> LatentTiles:
        return self.tiles

    def prefill(self, job: LatentJob) -> LatentTiles:
        return self.tiles


def with_tiles(runtime: Runtime, tiles: LatentTiles) -> Runtime:
    """They are not shrunk to fit."""
    facts, device = CudaAdapter().probe(), runtime.device
    limits = driver.active.utils.get_device_properties(device.torch_device.index)
    tuning = choose_tuning(facts.cuda_capability, 1 << 30, limits["multiprocessor_count"])
    return complete(triton_kernels(device, facts, attrs.evolve(tuning, latent=OneChoice(tiles))))


def sweep(runtime: Runtime, limit: float) -> None:
    for shape, choices in (((64, 4096), DECODE_TILES), ((4, 2048, 2048), PREFILL_TILES)):
        case = Case(runtime, LITE, *shape)
        print(f"{case.name}")
        for tiles in (LatentTiles(*choice) for choice in choices):
            try:
                show(str(tiles), case, with_tiles(runtime, tiles), limit)
            except (OutOfResources, AssertionError) as error:
                print(f"  {tiles}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sweep", action="store_true", help="time other tiles")
    wants_sweep = parser.parse_args().sweep
    runtime, limit = open_runtime("cuda"), bandwidth()
    print(f"{torch.cuda.get_device_name()}: {limit / 1e12:.2f} TB/s")
    if wants_sweep:
        sweep(runtime, limit)
        return

    def measure(*settings: object) -> float:
        case = Case(runtime, *settings)
        return show(case.name, case, runtime, limit)

    print("decode")
    share = measure(LITE, 64, 4096)
    measure(LITE, 1, 32768)
    measure(LITE, 256, 1024)
    measure(LITE, 64, 4096, 1, KVDType.FP8_E4M3)
    measure(FULL, 64, 4096)
    print("prefill")
    measure(LITE, 4, 2048, 2048)
    measure(LITE, 1, 32768, 32)
    print("sparse: selecting and attending")
    show_sparse(runtime, 64, 8192)
    show_sparse(runtime, 1, 131_072)
    show_sparse(runtime, 1, 16_384, 1024)
    print("DeepSeek-V2-Lite's experts")
    show_experts(runtime, EXPERTS, (1, 32, 64, 4096), limit)
    if share < TARGET:
        sys.exit(f"Decode reads its cache at {share:.0%} of the bandwidth, below {TARGET:.0%}.")


if __name__ == "__main__":
    main()
