"""The contracts of an attention backend."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import pytest
import torch
from torch import Tensor

from ...domain import AttentionSpec, HexinferError, KVDType
from ...ports import Norm, StepShape
from ...ports.ops.attention import bind_attention, takes_sinks
from ..harness.harness import EPS32, Harness, assert_close, bits
from ..harness.paged import Paged, Span, has_dense_planes
from ..harness.variants import Axis, over
from ..oracles import attention as oracle
from ..oracles.linear import Expected, normed

# A whole prompt, a decode, a later chunk, a sequence that sits the step out, and a first token.
_MIXED = (Span(19, 19), Span(33, 1), Span(37, 6), Span(5, 0), Span(1, 1))
_SHORT = (Span(18, 3), Span(21, 1))


class Workload(NamedTuple):
    spec: AttentionSpec
    spans: Sequence[Span] = _SHORT
    block_size: int = 16
    interleaved: bool = False


# A decode that is long enough to be split, a chunk, and a first token.
SINKS = Workload(AttentionSpec(6, 2, 32, sinks=True), (Span(400, 1), Span(30, 9), Span(1, 1)))
_HEADS = {
    "size2": Workload(AttentionSpec(3, 3, 2)),
    "size6": Workload(AttentionSpec(6, 2, 6), block_size=1),
    "size34": Workload(AttentionSpec(7, 1, 34), block_size=5),
    "size64": Workload(AttentionSpec(9, 3, 64)),
    "size80": Workload(AttentionSpec(2, 2, 80), block_size=32),
    "size96": Workload(AttentionSpec(4, 2, 96, scale=0.05)),
    "size128": Workload(AttentionSpec(8, 2, 128)),
    "size256": Workload(AttentionSpec(2, 1, 256)),
    "group20": Workload(AttentionSpec(20, 1, 16)),
    "interleaved": Workload(AttentionSpec(4, 2, 16), interleaved=True),
}
_CONTEXTS = {
    "long_decode": Workload(AttentionSpec(4, 2, 32), (Span(701, 1), Span(256, 1), Span(2, 1))),
    "long_chunk": Workload(AttentionSpec(2, 1, 32), (Span(330, 70), Span(257, 1)), 48),
    "wide_mixed": Workload(AttentionSpec(8, 2, 128), _MIXED),
    "long_prompt": Workload(AttentionSpec(2, 2, 16), (Span(150, 150),)),
    "softcap": Workload(AttentionSpec(4, 2, 64, softcap=1.5), _MIXED),
    "softcap_long": Workload(
        AttentionSpec(2, 1, 32, 150, softcap=3.0), (Span(300, 1), Span(170, 40))
    ),
    "window1": Workload(AttentionSpec(2, 2, 16, window=1)),
    "window7": Workload(AttentionSpec(4, 2, 16, window=7), _MIXED),
    "window100": Workload(AttentionSpec(2, 1, 32, window=100), (Span(400, 1), Span(130, 40))),
}
_BIDIRECTIONAL = {
    "mixed": Workload(AttentionSpec(4, 2, 32), _MIXED),
    "long": Workload(AttentionSpec(2, 1, 16), (Span(200, 150), Span(40, 1))),
    "window": Workload(AttentionSpec(2, 2, 16, window=7), (Span(50, 30),)),
    "few": Workload(AttentionSpec(2, 1, 16), (Span(9, 3), Span(4, 0), Span(4, 0))),
}


def rope_table(harness: Harness, positions: int, head_size: int) -> Tensor:
    angles = harness.between(0, 6.28, positions, head_size // 2)
    return torch.cat((angles.cos(), angles.sin()), 1)


def skip_undeclared_scores(harness: Harness, workload: Workload) -> None:
    backend = harness.variant.backend
    if workload.spec.softcap and not backend.softcap:
        pytest.skip("the backend does not declare softcap")
    if workload.spec.sinks and not (
        backend.sinks and takes_sinks(harness.runtime.attention[backend.name])
    ):
        pytest.skip("the backend has no sinks")


def random_sinks(harness: Harness, spec: AttentionSpec) -> Tensor | None:
    """Most take a share of the softmax. Two are too far from any score to exponentiate."""
    if not spec.sinks:
        return None
    sinks = harness.between(2, 8, spec.heads)
    sinks[0], sinks[-1] = -150, 150
    return harness.put(sinks)


def _paged(
    harness: Harness, workload: Workload, scales: tuple[float, float] = (0.37, 2.5)
) -> Paged:
    if not has_dense_planes(harness, harness.variant.kv_dtype):
        pytest.skip("the backend has a cache format of its own")
    if workload.spec.head_size > (harness.variant.backend.max_head_size or workload.spec.head_size):
        pytest.skip("the backend declares a smaller head size")
    skip_undeclared_scores(harness, workload)
    return Paged(
        harness,
        workload.spec,
        [span.length for span in workload.spans],
        workload.block_size,
        scales,
        interleaved=workload.interleaved,
    )


def _attention_eps(harness: Harness) -> float:
    """A 16-bit kernel may multiply in the cache's dtype."""
    coarser = harness.activations.itemsize == 2 and harness.variant.kv_dtype is KVDType.BFLOAT16
    return torch.finfo(torch.bfloat16).eps if coarser else harness.eps


def _hold_store(
    paged: Paged, spans: Sequence[Span], norms: tuple[Norm | None, Norm | None] = (None, None)
) -> None:
    """Binds once, then stores two different steps and an empty one."""
    harness, spec, cache = paged.harness, paged.spec, paged.cache
    rope = rope_table(harness, max(span.length for span in spans), spec.head_size)
    qkv = harness.empty(paged.rows, paged.qkv_width, strided=True)
    command = paged.backend.store(
        qkv,
        spec,
        paged.batch,
        cache,
        rope=harness.put(rope),
        query_norm=norms[0],
        key_norm=norms[1],
    )
    for step in (spans, [Span(span.length, 1) for span in spans]):
        paged.shuffle()
        shape, given = paged.step(step), harness.normal(*qkv.shape)
        given[0, -spec.head_size :] = 0  # a head of zeros has no int8 scale to divide by
        paged.batch.slots[1] = -1
        qkv.copy_(given)
        harness.run(command, shape, [qkv[: shape.tokens], *cache.planes.values()])

        heads = given[: shape.tokens].unflatten(1, (-1, spec.head_size))
        q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        angles = rope[paged.batch.positions[: shape.tokens].cpu()]
        found = qkv[: shape.tokens, : paged.query_width].reshape(q.shape)
        assert_close("q", found, *oracle.rotated(normed(q, norms[0]), angles, harness.eps))
        keys = oracle.rotated(normed(k, norms[1]), angles, harness.eps)
        _hold_cache(paged, shape, keys, Expected(v.double(), torch.zeros(v.shape)))
    harness.run(command, StepShape(0))


def _hold_cache(paged: Paged, shape: StepShape, keys: Expected, values: Expected) -> None:
    slots, planes = paged.batch.slots[: shape.tokens].cpu(), paged.read()
    kept = slots >= 0
    for name, heads in (("key", keys), ("value", values)):
        expected, tolerance = oracle.stored(paged.cache, name, heads)
        found = oracle.decoded(paged.cache, name, planes)[slots[kept]]
        assert_close(f"The cached {name}", found, expected[kept], tolerance[kept])
        if f"{name}_scale" in planes:
            scale, slack = (each[kept].abs().amax(-1, keepdim=True) / 127 for each in heads)
            found = planes[f"{name}_scale"][slots[kept]].where(scale > 0, 0)
            assert_close(f"The {name} scale", found, scale, slack + 2 * EPS32 * scale)
    for name, plane in planes.items():
        touched = (bits(plane).contiguous().view(torch.uint8) != 0xFF).flatten(1).any(1)
        touched[slots[kept]] = False
        assert not touched.any(), f"It wrote the {name} of slot {int(touched.nonzero()[0])}."


def _hold_attend(
    paged: Paged, spans: Sequence[Span], sharpness: float = 2, horizons: Tensor | None = None
) -> None:
    """Binds once, then attends in two steps with different tables, and in an empty one."""
    harness, spec, cache = paged.harness, paged.spec, paged.cache
    q, out = (harness.empty(paged.rows, paged.query_width, strided=True) for _ in range(2))
    batch, sinks = attrs.evolve(paged.batch, horizons=horizons), random_sinks(harness, spec)
    command = bind_attention(paged.backend, q, spec, batch, cache, out, sinks)
    for step in (spans, [Span(max(1, spans[0].length - 2), 1)]):
        paged.shuffle()
        shape = paged.step(step)
        held = [_fill(paged, sequence, span.length) for sequence, span in enumerate(step)]
        q.copy_(harness.normal(*q.shape, scale=sharpness))
        if horizons is not None:
            horizons[: shape.tokens] = torch.cat([_horizons(span) for span in step])
        # One sequence more than there are is padding, as when a program rounds a shape up.
        harness.run(command, StepShape(shape.tokens, shape.sequences + 1), [out[: shape.tokens]])
        _hold_outputs(paged, step, q, held, out, horizons, sinks)
    harness.run(command, StepShape(0))


def _horizons(span: Span) -> Tensor:
    """A range that began in an earlier step, some causal tokens, and a range up to the end."""
    positions = torch.arange(span.length - span.queries, span.length)
    first, second = (span.length - span.queries * left // 5 for left in (2, 1))
    return positions.clamp(min=first - 1).where(positions < second, span.length - 1)


def _fill(paged: Paged, sequence: int, length: int) -> tuple[Tensor, Tensor]:
    """Writes random keys and values without the backend, and returns them as stored."""
    slots, held = paged.slots(sequence, torch.arange(length)), []
    for name in ("key", "value"):
        shape = (length, paged.spec.kv_heads, paged.spec.head_size)
        planes = oracle.encoded(
            paged.cache, name, paged.harness.normal(*shape, dtype=torch.float32)
        )
        for plane, values in planes.items():
            paged.write(plane, slots, values)
        held.append(oracle.decoded(paged.cache, name, planes))
    return held[0], held[1]


def _hold_outputs(
    paged: Paged,
    spans: Sequence[Span],
    q: Tensor,
    held: Sequence[tuple[Tensor, Tensor]],
    out: Tensor,
    horizons: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    start, eps = 0, _attention_eps(paged.harness)
    for sequence, ((length, queries), (keys, values)) in enumerate(zip(spans, held, strict=True)):
        rows = slice(start, start := start + queries)
        if queries:
            reach = None if horizons is None else horizons[rows].cpu()
            seen = (keys[:length], values[:length])
            expected = oracle.attended(q[rows], *seen, paged.spec, eps, reach, sinks)
            assert_close(f"Sequence {sequence}'s output", out[rows], *expected)


class AttentionContract:
    @over(Axis.CACHES)
    def test_store_rotates_and_caches_each_token_in_its_slot(self, harness: Harness) -> None:
        _hold_store(_paged(harness, Workload(AttentionSpec(4, 2, 32), _MIXED)), _MIXED)

    @over(Axis.CACHES, _HEADS, spread=True)
    def test_store_norms_heads_of_any_size(self, harness: Harness, case: Workload) -> None:
        size = case.spec.head_size
        _hold_store(_paged(harness, case), case.spans, (harness.norm(size), harness.norm(size)))

    @over(Axis.FP8_CACHES)
    def test_fp8_stores_value_over_scale_and_saturates(self, harness: Harness) -> None:
        paged = _paged(harness, Workload(AttentionSpec(1, 1, 4), [Span(1, 1)]), scales=(4.0, 0.5))
        given = torch.tensor([[0, 0, 0, 0, 1024, -1024, 4, 0, 49152, -49152, 1, 0]])
        qkv, rope = (
            harness.put(given.to(harness.activations)),
            harness.put(torch.tensor([[1.0, 1, 0, 0]])),
        )
        command = paged.backend.store(qkv, paged.spec, paged.batch, paged.cache, rope=rope)
        harness.run(command, paged.step([Span(1, 1)]), [qkv, *paged.cache.planes.values()])
        slot, planes = int(paged.batch.slots[0]), paged.read()
        largest = torch.finfo(planes["value"].dtype).max
        assert_close("key", planes["key"][slot].float(), torch.tensor([256, -256, 1, 0]))
        assert_close(
            "value", planes["value"][slot].float(), torch.tensor([largest, -largest, 2, 0])
        )

    @over(Axis.CACHES)
    def test_attend_matches_float64_on_a_mixed_batch(self, harness: Harness) -> None:
        _hold_attend(_paged(harness, Workload(AttentionSpec(4, 2, 32), _MIXED)), _MIXED)

    @over(Axis.CACHES, _HEADS | _CONTEXTS, spread=True)
    def test_attend_matches_float64_at_any_shape(self, harness: Harness, case: Workload) -> None:
        _hold_attend(_paged(harness, case), case.spans)

    @over(Axis.CACHES, {"sinks": SINKS}, spread=True)
    def test_attend_leaves_each_sink_its_share(self, harness: Harness, case: Workload) -> None:
        _hold_attend(_paged(harness, case), case.spans)

    @over(Axis.CACHES, _BIDIRECTIONAL, spread=True)
    def test_attend_sees_up_to_each_horizon_or_refuses_them(
        self, harness: Harness, case: Workload
    ) -> None:
        paged = _paged(harness, case)
        horizons = harness.ints([0] * paged.rows)
        if harness.variant.backend.prefix_lm:
            _hold_attend(paged, case.spans, horizons=horizons)
            return
        q, out = (harness.empty(paged.rows, paged.query_width) for _ in range(2))
        batch = attrs.evolve(paged.batch, horizons=horizons)
        with pytest.raises(HexinferError):
            paged.backend.attend(q, paged.spec, batch, paged.cache, out)

    @over(Axis.BACKENDS)
    def test_attend_takes_scores_too_large_to_exponentiate(self, harness: Harness) -> None:
        workload = Workload(AttentionSpec(2, 1, 16), (Span(150, 2), Span(1, 1)))
        _hold_attend(_paged(harness, workload), workload.spans, sharpness=200)

    @over(Axis.CACHES)
    def test_attend_reads_what_earlier_steps_stored(self, harness: Harness) -> None:
        """It looks at no plane. Keys and values are 0 or 1 in size, which every format holds."""
        spec, lengths = AttentionSpec(4, 2, 16), (21, 7)
        paged = Paged(harness, spec, lengths, scales=(0.5, 4.0))
        given = [harness.integers(-1, 2, length, paged.qkv_width).double() for length in lengths]
        heads = [each.view(len(each), -1, spec.head_size) for each in given]
        held = [(each[:, 4:6], each[:, 6:]) for each in heads]
        qkv, out = (
            harness.empty(paged.rows, paged.qkv_width),
            harness.empty(paged.rows, paged.query_width),
        )
        no_turn = harness.put(torch.tensor([1.0, 0.0]).repeat_interleave(8).repeat(21, 1))
        q = qkv[:, : paged.query_width]
        store = paged.backend.store(qkv, spec, paged.batch, paged.cache, rope=no_turn)
        attend = paged.backend.attend(q, spec, paged.batch, paged.cache, out)
        for spans in ([Span(15, 15), Span(6, 6)], [Span(21, 6), Span(7, 1)]):
            shape = paged.step(spans)
            rows = [x[n - count : n] for x, (n, count) in zip(given, spans, strict=True)]
            qkv[: shape.tokens] = torch.cat(rows)
            harness.run(store, shape, [qkv[: shape.tokens], *paged.cache.planes.values()])
            harness.run(attend, shape, [out[: shape.tokens]])
            _hold_outputs(paged, spans, q, held, out)
