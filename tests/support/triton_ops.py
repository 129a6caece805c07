"""The Triton ops on host tensors, and scenes that both the interpreter and a GPU run."""

from functools import partial
from types import SimpleNamespace

import attrs
import torch

from hexinfer.adapters.cuda import CudaAdapter
from hexinfer.adapters.shared.torch_device import TorchDevice
from hexinfer.domain import DeviceFacts, KVDType, Layout
from hexinfer.domain.cache.spec import CacheSpec, dense_planes
from hexinfer.domain.model.quantization.at_load import FP8, W4, W6
from hexinfer.domain.units import GIB
from hexinfer.ports import AttentionBatch, LayerCache, Norm, StepShape, allocate_planes
from support.adapters import FakeAdapter

BLOCK = 16


def host_adapter(tuning, capability=None):
    """The CUDA adapter's declaration and ops, with no GPU."""
    from hexinfer.adapters.cuda.prefill import bind_hopper_prefill, hopper_latent_prefill
    from hexinfer.adapters.shared.triton.runtime import triton_kernels

    facts = DeviceFacts(name="Host", total_memory=8 * GIB, cuda_capability=capability)
    platform = attrs.evolve(CudaAdapter.platform, name="host", graphs_by_default=False)
    own = (bind_hopper_prefill, hopper_latent_prefill)
    make = partial(triton_kernels, TorchDevice(), facts, tuning, *own)
    return FakeAdapter(platform, make, facts)


def relative_error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


def spoil_unused_slots(workload):
    for (length, _), table in zip(
        workload.spans, workload.batch.block_tables.tolist(), strict=True
    ):
        for plane in workload.cache.planes.values():
            plane[table[(length - 1) // BLOCK], (length - 1) % BLOCK + 1 :] = torch.nan


class Workload:
    """Sequences of (length, queries), in shuffled blocks that follow `unused` others."""

    def __init__(self, runtime, spec, spans, dtype, kv_dtype, layout=Layout.NHD, unused=0):
        self.backend, self.spec, self.spans = runtime.attention["triton_attn"], spec, spans
        where = runtime.device.torch_device
        torch.manual_seed(0)
        needs = [-(-length // BLOCK) for length, _ in spans]
        tables = (torch.randperm(sum(needs)) + unused).split(needs)
        planes = CacheSpec(dense_planes(spec, KVDType(kv_dtype)))
        planes = allocate_planes(runtime.device, planes, layout, unused + sum(needs), BLOCK)
        self.cache = LayerCache(KVDType(kv_dtype), planes)
        for name, plane in planes.items():
            values = torch.randn(plane[unused:].shape, device=where)
            if plane.dtype == torch.int8:
                values = (values * 40).clamp(-127, 127)
            plane[unused:] = values.abs() / 50 + 0.01 if "scale" in name else values
        positions = [torch.arange(length - count, length) for length, count in spans]
        slots = [t[p // BLOCK] * BLOCK + p % BLOCK for t, p in zip(tables, positions, strict=True)]
        lengths, counts = torch.tensor(spans).T
        fields = {
            "positions": torch.cat(positions),
            "slots": torch.cat(slots),
            "query_starts": counts.cumsum(0) - counts,
            "query_counts": counts,
            "lengths": lengths,
            "block_tables": torch.nn.utils.rnn.pad_sequence(list(tables), batch_first=True),
        }
        self.batch = AttentionBatch(**{k: v.to(where, torch.int32) for k, v in fields.items()})
        self.shape = StepShape(int(counts.sum()), len(spans))
        size = (self.shape.tokens, spec.heads * spec.head_size)
        self.queries = torch.randn(size, device=where).to(dtype)
        self.out = torch.full_like(self.queries, torch.nan)

    def bind_attend(self, **sinks):
        return self.backend.attend(
            self.queries, self.spec, self.batch, self.cache, self.out, **sinks
        )

    def bind_store(self, qkv, **norms):
        """With a rotation that turns nothing."""
        rope = torch.tensor([1.0, 0.0], device=qkv.device).repeat_interleave(
            self.spec.head_size // 2
        )
        rope = rope.expand(int(self.batch.lengths.max()), -1)
        return self.backend.store(qkv, self.spec, self.batch, self.cache, rope=rope, **norms)

    def fused_error(self, normed=False, **sinks):
        """Of one token's store and attend as one command, against the two: result and cache."""
        spec, where = self.spec, self.out.device
        qkv = torch.randn(1, (spec.heads + 2 * spec.kv_heads) * spec.head_size)
        qkv, gains = qkv.to(self.out), torch.rand(2, spec.head_size, device=where) + 0.5
        angles = 6 * torch.rand(int(self.batch.lengths.max()), spec.head_size // 2, device=where)
        given = {"rope": torch.cat([angles.cos(), angles.sin()], 1)}
        if normed:
            given |= {"query_norm": Norm(gains[0], 1e-6), "key_norm": Norm(gains[1], 1e-5)}
        self.queries = qkv[:, : self.out.shape[1]]
        store = self.backend.store(qkv, spec, self.batch, self.cache, **given)
        attend, slots, results = self.bind_attend(**sinks), self.batch.slots, []
        planes = [plane.flatten(0, 1) for plane in self.cache.planes.values()]
        for commands in ([attend.after(store)], [store, attend]):
            self.out.fill_(torch.nan)
            for plane in planes:
                plane[int(slots[0]) : int(slots[0]) + 1] = torch.nan
            for command in commands:
                command.run(self.shape)
            results.append([self.out.double(), *(plane.double()[slots] for plane in planes)])
        errors = [relative_error(*pair) for pair in zip(*results, strict=True)]
        return float(torch.tensor(errors).max())

    def held(self, name, sequence):
        """A sequence's keys or values in float64: [length, heads, size]."""
        length = self.spans[sequence][0]
        plane, blocks = self.cache.planes[name], self.batch.block_tables[sequence]
        values = plane.view(torch.uint8)[blocks].view(plane.dtype).float().double()
        if plane.dtype == torch.int8:
            values *= self.cache.planes[f"{name}_scale"][blocks]
        return values.flatten(0, 1)[:length]

    def worst_error(self, sinks=None):
        """Of any sequence's output, against float64."""
        spec, errors = self.spec, []
        counts = [count for _, count in self.spans]
        for sequence, (q, found) in enumerate(
            zip(self.queries.split(counts), self.out.split(counts), strict=True)
        ):
            keys, values = self.held("key", sequence), self.held("value", sequence)
            q = q.double().view(len(q), spec.kv_heads, -1, spec.head_size)
            seen = torch.arange(len(keys), device=q.device)
            behind = seen[-len(q) :, None] - seen
            scores = torch.einsum("qhgd,khd->hgqk", q, keys) * spec.scale
            scores.masked_fill_((behind < 0) | (behind >= (spec.window or len(keys))), -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks.double().view(spec.kv_heads, -1, 1, 1))
            expected = torch.einsum("hgqk,khd->qhgd", (scores - total).exp(), values)
            errors.append(relative_error(found, expected.flatten(1)))
        return float(torch.tensor(errors).max())  # unlike max(), it keeps a NaN


def grouped_weight(form, outputs, inputs, **more):
    """Random codes and factors, as the contracts draw them."""
    from hexinfer.testing.contracts import groups

    draw = SimpleNamespace(
        needs=lambda _: None,
        integers=lambda low, high, *shape: torch.randint(low, high, shape),
        normal=lambda *shape, dtype: torch.randn(shape, dtype=dtype),
    )
    named = groups.FORMATS | {"w4": W4, "w6": W6, "fp8": FP8}
    weight = groups.grouped_weight(draw, outputs, inputs, named[form])
    if form == "fp8":
        more["scales"] = weight.groups.scales[:, :1].expand_as(weight.groups.scales).contiguous()
    return attrs.evolve(weight, bias=None, groups=attrs.evolve(weight.groups, **more))
