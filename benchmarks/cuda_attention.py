"""Paged attention at Llama-3.1-8B's head shapes, in shuffled pages under graph replay.

    python benchmarks/cuda_attention.py [--no-peer]

Prefill with an fp8 cache or a window is timed in turns with our own plain prefill, and counts only
the keys that each query sees. The rest is timed in turns with FlashInfer, on the same pages, and in
decode with its fastest backend. That needs flashinfer-python, whose first compile takes minutes.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from hexinfer.domain import AttentionSpec, KVDType
from hexinfer.ports import AttentionBatch, LayerCache, Runtime, StepShape
from hexinfer.wiring import open_runtime

SPEC, PAGE = AttentionSpec(32, 8, 128), 16
DECODES = ((1, 32768), (16, 4096), (64, 1024), (64, 4096), (256, 2048))
PREFILLS = ((8, 1024), (1, 8192))
EXTENSION = (1, 32768, 32)
VARIANTS = ((KVDType.FP8_E4M3, None), (KVDType.BFLOAT16, 4096), (KVDType.BFLOAT16, 1024))
STORED = {KVDType.BFLOAT16: torch.bfloat16, KVDType.FP8_E4M3: torch.float8_e4m3fn}
# A replay goes through this many caches, so that the L2 holds none of them.
LAYERS = 8

Work = Callable[[], object]


class Case:
    def __init__(
        self, sequences: int, length: int, queries: int, dtype: KVDType, window: int | None = None
    ) -> None:
        self.spec = attrs.evolve(SPEC, window=window)
        self.sequences, self.length, self.dtype = sequences, length, dtype
        pages = sequences * length // PAGE
        size = (pages, PAGE, SPEC.kv_heads, SPEC.head_size)
        self.layers = [
            tuple(torch.randn(size, device="cuda").to(STORED[dtype]) for _ in "kv")
            for _ in range(LAYERS)
        ]
        self.pages = torch.randperm(pages, device="cuda").int()
        self.starts = self._integers(queries).cumsum(0, dtype=torch.int32) - queries
        self.counts = self._integers(queries)
        size = (sequences * queries, SPEC.heads, SPEC.head_size)
        self.q = torch.randn(size, device="cuda", dtype=torch.bfloat16)
        self.out = torch.empty_like(self.q)
        self.bytes = sum(plane.nbytes for plane in self.layers[0])
        seen = sum(min(length - back, window or length) for back in range(queries))
        self.flops = 4 * sequences * seen * SPEC.heads * SPEC.head_size

    def ours(self, runtime: Runtime) -> Work:
        batch = AttentionBatch(
            positions=self.starts,
            slots=self.starts,
            query_starts=self.starts,
            query_counts=self.counts,
            lengths=self._integers(self.length),
            block_tables=self.pages.view(self.sequences, -1),
        )
        attend, q = runtime.attention["triton_attn"].attend, self.q.flatten(1)
        caches = [LayerCache(self.dtype, {"key": k, "value": v}) for k, v in self.layers]
        commands = [attend(q, self.spec, batch, cache, self.out.flatten(1)) for cache in caches]
        return lambda: [each.run(StepShape(len(q), self.sequences)) for each in commands]

    def peer(self, backend: str) -> Work:
        import flashinfer

        workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
        edges = torch.arange(self.sequences + 1, dtype=torch.int32, device="cuda")
        layout = (edges * (self.length // PAGE), self.pages, self._integers(PAGE))
        heads = (SPEC.heads, SPEC.kv_heads, SPEC.head_size, PAGE)
        dtypes = {"q_data_type": self.q.dtype, "kv_data_type": STORED[self.dtype]}
        if len(self.q) > self.sequences:
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
            wrapper.plan(edges * self.length, *layout, *heads, causal=True, **dtypes)
        else:
            choice = {} if backend == "plain" else {"use_tensor_cores": True, "backend": backend}
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, **choice)
            wrapper.plan(*layout, *heads, **dtypes)
        return lambda: [wrapper.run(self.q, layer, out=self.out) for layer in self.layers]

    def _integers(self, value: int) -> Tensor:
        return torch.full((self.sequences,), value, dtype=torch.int32, device="cuda")


def replay_seconds(works: Sequence[Work], rounds: int = 15) -> list[float]:
    """The median of each, with the works taking turns."""
    graphs = [torch.cuda.CUDAGraph() for _ in works]
    for graph, work in zip(graphs, works, strict=True):
        work()
        with torch.cuda.graph(graph):
            work()
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for graph, taken in zip(graphs, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the device busy while the host queues the timed one
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            taken.append(start.elapsed_time(end) / 1000)
    return [statistics.median(taken) for taken in times]


def compare(runtime: Runtime, case: Case, backends: Sequence[str], amount: int, unit: str) -> float:
    works, results = [case.ours(runtime), *map(case.peer, backends)], []
    for work in works:
        case.out.fill_(torch.nan)
        work()
        results.append(case.out.float())
    for result in results[1:]:
        assert (results[0] - result).norm() < 0.01 * result.norm(), "The two sides disagree."
    ours, *peers = (amount * LAYERS / seconds / 1e12 for seconds in replay_seconds(works))
    shown = ", ".join(f"{name} {rate:.3g}" for name, rate in zip(backends, peers, strict=True))
    ratio = ours / max(peers)
    print(f"  {case.sequences} x {case.length}: {ours:.3g} {unit}; {shown}; {ratio:.2f}x")
    return ratio


def beside_our_own(runtime: Runtime) -> None:
    print("prefill, as a share of our own with a bfloat16 cache and no window")
    for count, length in PREFILLS:
        kinds = [(KVDType.BFLOAT16, None), *(v for v in VARIANTS if (v[1] or 0) < length)]
        cases = [Case(count, length, length, *kind) for kind in kinds]
        times = replay_seconds([case.ours(runtime) for case in cases])
        rates = [c.flops * LAYERS / seconds / 1e12 for c, seconds in zip(cases, times, strict=True)]
        for (dtype, window), rate in zip(kinds, rates, strict=True):
            name = f"{count} x {length}, {dtype}" + (f", window {window}" if window else "")
            print(f"  {name}: {rate:.0f} TFLOP/s; {rate / rates[0]:.2f}x")
    case = Case(*EXTENSION, KVDType.BFLOAT16)
    seconds = replay_seconds([case.ours(runtime)])[0] / LAYERS
    rate = case.bytes / seconds / 1e12
    print(f"{len(case.q)} queries on {case.length} keys: {seconds * 1e6:.1f} us, {rate:.2f} TB/s")


def beside_flashinfer(runtime: Runtime) -> None:
    for dtype in STORED:
        print(f"decode, {dtype}")
        backends = ("plain", "fa2") if dtype.uses_fp8 else ("plain", "fa2", "fa3")
        cases = (Case(*shape, 1, dtype) for shape in DECODES)
        ratios = [compare(runtime, case, backends, case.bytes, "TB/s") for case in cases]
        print(f"  geometric mean: {statistics.geometric_mean(ratios):.2f}x")
    print("prefill, bfloat16")
    cases = (Case(count, length, length, KVDType.BFLOAT16) for count, length in PREFILLS)
    ratios = [compare(runtime, case, ("fa3",), case.flops, "TFLOP/s") for case in cases]
    print(f"  geometric mean: {statistics.geometric_mean(ratios):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-peer", action="store_true", help="leave FlashInfer out")
    alone, runtime = parser.parse_args().no_peer, open_runtime("cuda")
    print(torch.cuda.get_device_name())
    beside_our_own(runtime)
    if not alone:
        beside_flashinfer(runtime)


if __name__ == "__main__":
    main()
