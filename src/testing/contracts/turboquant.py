"""The contracts of a TurboQuant backend."""

import copy
from collections.abc import Sequence

import attrs
import pytest
import torch
from torch import Tensor

from ...domain import AttentionSpec, HexinferError, KVDType
from ...ports import Command, Norm, StepShape
from ...ports.ops.attention import bind_attention
from ..harness.harness import EPS32, Harness, assert_close, bits
from ..harness.paged import MIDDLE_LAYER, Paged, Span, has_packed_planes
from ..harness.variants import Axis, over
from ..oracles import attention as attention_oracle
from ..oracles import turboquant as oracle
from ..oracles.linear import Expected, normed
from .attention import SINKS, Workload, random_sinks, rope_table, skip_undeclared_scores

_MIXED = (Span(19, 19), Span(33, 1), Span(37, 6), Span(5, 0), Span(1, 1))
_HEADS = {
    "size8": Workload(AttentionSpec(3, 3, 8), block_size=1),
    "size40": Workload(AttentionSpec(7, 1, 40), block_size=5),
    "size80": Workload(AttentionSpec(2, 2, 80), block_size=32),
    "size96": Workload(AttentionSpec(4, 2, 96, scale=0.05)),
    "size128": Workload(AttentionSpec(4, 1, 128)),
    "size256": Workload(AttentionSpec(2, 1, 256)),
}
_CONTEXTS = {
    "mixed": Workload(AttentionSpec(4, 2, 64), _MIXED),
    "softcap": Workload(AttentionSpec(2, 1, 32, softcap=1.5), _MIXED),
    "group20": Workload(AttentionSpec(20, 1, 16)),
    "long": Workload(AttentionSpec(2, 1, 32), (Span(270, 1), Span(140, 20)), 48),
    "deep": Workload(AttentionSpec(2, 1, 16), (Span(1100, 3),), 64),
    "window": Workload(AttentionSpec(2, 1, 16, window=50), (Span(200, 1), Span(70, 30))),
}
# The spread and the offset of three channels.
_KEYS = {"both": (10, 10), "plain": (0, 0), "loud": (20, 0), "offset": (0, 30)}


def _paged(harness: Harness, workload: Workload, layer: int = MIDDLE_LAYER) -> Paged:
    skip_undeclared_scores(harness, workload)
    if not has_packed_planes(harness, harness.variant.kv_dtype):
        pytest.skip("the backend has a cache format of its own")
    if workload.spec.head_size > (harness.variant.backend.max_head_size or workload.spec.head_size):
        pytest.skip("the backend declares a smaller head size")
    lengths = [span.length for span in workload.spans]
    return Paged(harness, workload.spec, lengths, workload.block_size, layer=layer)


def _bits(harness: Harness) -> tuple[int, int]:
    widths = oracle.BITS[harness.variant.kv_dtype]
    return widths["key"], widths["value"]


def _matmul_eps(harness: Harness) -> float:
    """A 16-bit kernel may rotate in float16."""
    return EPS32 if harness.activations == torch.float32 else torch.finfo(torch.float16).eps


def _hold_slots(paged: Paged, planes: oracle.Planes, keys: Expected, values: Tensor) -> None:
    key_bits, value_bits = _bits(paged.harness)
    oracle.assert_values(planes, value_bits, values)
    if key_bits < 8:
        oracle.assert_keys(planes, key_bits, keys, _matmul_eps(paged.harness))
    else:
        found = attention_oracle.decoded(paged.cache, "key", planes)
        assert_close("A key", found, *attention_oracle.stored(paged.cache, "key", keys))


def _hold_store(paged: Paged, spans: Sequence[Span], norms: Sequence[Norm | None]) -> None:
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
        paged.batch.slots[1] = -1
        qkv.copy_(given)
        harness.run(command, shape, [qkv[: shape.tokens], *cache.planes.values()])

        heads = given[: shape.tokens].unflatten(1, (-1, spec.head_size))
        q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        angles = rope[paged.batch.positions[: shape.tokens].cpu()]
        found = qkv[: shape.tokens, : paged.query_width].reshape(q.shape)
        assert_close(
            "q", found, *attention_oracle.rotated(normed(q, norms[0]), angles, harness.eps)
        )
        slots, planes = paged.batch.slots[: shape.tokens].cpu(), paged.read()
        kept, used = slots >= 0, slots[slots >= 0]
        keys = attention_oracle.rotated(normed(k[kept], norms[1]), angles[kept], harness.eps)
        _hold_slots(paged, {name: plane[used] for name, plane in planes.items()}, keys, v[kept])
        for name, plane in planes.items():
            touched = (bits(plane).contiguous().view(torch.uint8) != 0xFF).flatten(1).any(1)
            touched[used] = False
            assert not touched.any(), f"It wrote the {name} of slot {int(touched.nonzero()[0])}."
    harness.run(command, StepShape(0))


def _store(paged: Paged, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
    """One sequence of one head, with no rotary turn. Gives its slots."""
    harness, spans = paged.harness, [Span(len(k), len(k))]
    qkv = harness.put(torch.cat((q, k, v), 1).to(harness.activations))
    no_turn = torch.tensor([1.0, 0.0]).repeat_interleave(k.shape[1] // 2).repeat(len(k), 1)
    command = paged.backend.store(
        qkv, paged.spec, paged.batch, paged.cache, rope=harness.put(no_turn)
    )
    harness.run(command, paged.step(spans), [qkv, *paged.cache.planes.values()])
    slots = paged.slots(0, torch.arange(len(k)))
    return {name: plane[slots] for name, plane in paged.read().items()}


def _fill(paged: Paged, sequence: int, length: int, magnitude: float) -> dict[str, Tensor]:
    """Writes random slots without the backend, with values of about this magnitude."""
    harness, planes = paged.harness, {}
    for name, plane in paged.cache.planes.items():
        shape = (length, *plane.shape[2:])
        if name == "value_range":
            span = harness.between(0.1, 1, *shape) * torch.tensor(
                [-1, 2 ** (1 - _bits(harness)[1])]
            )
            span[::5, :, 1] = 0
            made = span * magnitude
        elif name == "key_gain":
            made = harness.between(0, 2, *shape)
        else:
            made = harness.normal(*shape) if name == "key" else harness.integers(0, 256, *shape)
        planes[name] = made.to(plane.dtype)
        paged.write(name, paged.slots(sequence, torch.arange(length)), planes[name])
    return planes


def _attended(
    paged: Paged, q: Tensor, planes: oracle.Planes, sinks: Tensor | None = None
) -> Expected:
    harness, spec, (key_bits, value_bits) = paged.harness, paged.spec, _bits(paged.harness)
    if key_bits == 8:
        keys = attention_oracle.decoded(paged.cache, "key", planes)
    else:
        q = oracle.turned(q.unflatten(1, (spec.heads, -1))).flatten(1)
        keys = oracle.turned_keys(planes, key_bits)
    values = oracle.values(planes, value_bits)
    exact, tolerance = attention_oracle.attended(q, keys, values, spec, harness.eps, sinks=sinks)
    # A kernel may sum the values' offsets apart, so what it rounds is as large as their range.
    peaks = values.abs().amax(-1, keepdim=True).expand_as(values)
    peak = attention_oracle.attended(q, keys, peaks, spec, harness.eps, sinks=sinks).value
    return Expected(exact, tolerance + (_matmul_eps(harness) + 2 * EPS32) * peak)


def hold_attend(
    harness: Harness, workload: Workload, sharpness: float = 2, magnitude: float = 3
) -> None:
    """Binds once, then attends in two steps with different tables, and in an empty one."""
    paged = _paged(harness, workload)
    q, out = (harness.empty(paged.rows, paged.query_width, strided=True) for _ in range(2))
    sinks = random_sinks(harness, paged.spec)
    command = bind_attention(paged.backend, q, paged.spec, paged.batch, paged.cache, out, sinks)
    for step in (workload.spans, [Span(workload.spans[0].length - 2, 1)]):
        paged.shuffle()
        shape, start = paged.step(step), 0
        held = [_fill(paged, i, span.length, magnitude) for i, span in enumerate(step)]
        q.copy_(harness.normal(*q.shape, scale=sharpness))
        # One sequence more than there are is padding, as when a program rounds a shape up.
        harness.run(command, StepShape(shape.tokens, shape.sequences + 1), [out[: shape.tokens]])
        for sequence, (span, planes) in enumerate(zip(step, held, strict=True)):
            rows = slice(start, start := start + span.queries)
            if span.queries:
                expected = _attended(paged, q[rows], planes, sinks)
                assert_close(f"Sequence {sequence}'s output", out[rows], *expected)
    harness.run(command, StepShape(0))


def _attend_all(paged: Paged, q: Tensor) -> Tensor:
    """Over what `_store` left."""
    harness, out = paged.harness, paged.harness.empty(*q.shape)
    command = paged.backend.attend(harness.put(q), paged.spec, paged.batch, paged.cache, out)
    harness.run(command, StepShape(len(q), 1), [out])
    return out


def _one_head(harness: Harness, size: int, length: int, layer: int = MIDDLE_LAYER) -> Paged:
    return _paged(harness, Workload(AttentionSpec(1, 1, size), [Span(length, length)]), layer)


def key_error(harness: Harness, keys: Tensor) -> float:
    """Of these keys as the backend stores them, as a multiple of Lloyd-Max's."""
    planes = _store(_one_head(harness, keys.shape[1], len(keys)), keys, keys, keys)
    key_bits = _bits(harness)[0]
    return oracle.key_error(planes, key_bits, keys[:, None]) / oracle.LLOYD_MAX_ERROR[key_bits]


class TurboQuantContract:
    @over(Axis.PACKED_CACHES, _HEADS | {"mixed": _CONTEXTS["mixed"]}, spread=True)
    def test_turboquant_stores_the_nearest_codes(self, harness: Harness, case: Workload) -> None:
        size = case.spec.head_size
        norms = (harness.norm(size), harness.norm(size)) if size != 64 else (None, None)
        _hold_store(_paged(harness, case), case.spans, norms)

    @over(Axis.PACKED_CACHES, {f"size{size}": size for size in (16, 24, 32, 48, 64)}, spread=True)
    def test_turboquant_stores_heads_of_any_range_and_reads_them(
        self, harness: Harness, case: int
    ) -> None:
        noise = harness.normal(7, case, dtype=torch.float32)
        heads = noise * torch.tensor([1, 0, 0, 1e-6, 0.01, 1e4, 1e30])[:, None]
        heads += torch.tensor([0, 0, -3.3, 0, 100, 0, 0])[:, None]
        heads = heads.clamp(
            -torch.finfo(harness.activations).max, torch.finfo(harness.activations).max
        )
        heads = heads.to(harness.activations)
        paged, q = _one_head(harness, case, 7), harness.normal(7, case, scale=0.01)
        planes = _store(paged, q, heads, heads)
        keys = Expected(heads[:, None].double(), torch.zeros(7, 1, case))
        _hold_slots(paged, planes, keys, heads[:, None])
        # The last head saturates, and float16 need not hold a result made of it.
        exact, tolerance = _attended(paged, q, planes)
        assert_close("The output", _attend_all(paged, q)[:6], exact[:6], tolerance[:6])

    @over(Axis.PACKED_CACHES, {"value": 1, "key": 0}, spread=True)
    def test_turboquant_keeps_a_nan(self, harness: Harness, case: int) -> None:
        if _bits(harness)[case] == 8:
            pytest.skip("the keys are plain fp8")
        paged, heads = _one_head(harness, 32, 1), harness.normal(3, 1, 32)
        heads[1 + case, 0, 20] = torch.nan
        _store(paged, *heads)
        assert _attend_all(paged, heads[0]).isnan().all(), "A NaN became a number."

    @over(Axis.PACKED_CACHES, _KEYS, spread=True)
    def test_turboquant_keys_have_lloyd_maxs_error(
        self, harness: Harness, case: tuple[int, int]
    ) -> None:
        if _bits(harness)[0] == 8:
            pytest.skip("the keys are plain fp8")
        keys, channels = harness.normal(48, 128), harness.shuffled(128)[:3]
        keys[:, channels] += harness.normal(48, 3, scale=case[0]) + case[1]
        assert key_error(harness, keys) <= 1.15

    @over(Axis.PACKED_CACHES, _HEADS | _CONTEXTS, spread=True)
    def test_turboquant_attends_as_float64_does(self, harness: Harness, case: Workload) -> None:
        hold_attend(harness, case)

    @over(Axis.PACKED_CACHES, {"sinks": SINKS}, spread=True)
    def test_turboquant_leaves_each_sink_its_share(self, harness: Harness, case: Workload) -> None:
        hold_attend(harness, case)

    @over(
        Axis.PACKED_CACHES, {"sharp": (200, 3), "large": (2, 3e4), "small": (2, 1e-3)}, spread=True
    )
    def test_turboquant_attends_at_any_scale(
        self, harness: Harness, case: tuple[float, float]
    ) -> None:
        hold_attend(harness, Workload(AttentionSpec(2, 1, 16), (Span(70, 2), Span(1, 1))), *case)

    @over(Axis.PACKED_CACHES, {"second": 1, "second_last": 3}, spread=True)
    def test_turboquant_leaves_the_outer_layers_uncompressed(
        self, harness: Harness, case: int
    ) -> None:
        paged = _one_head(harness, 16, 5, layer=case)
        q, k, v = harness.normal(3, 5, 16, dtype=harness.weights).to(harness.activations)
        planes = _store(paged, q, k, v)
        assert {plane.dtype for plane in planes.values()} == {harness.weights}
        assert_close("The cached key", planes["key"][:, 0], k)
        assert_close("The cached value", planes["value"][:, 0], v)
        expected = attention_oracle.attended(q, k[:, None], v[:, None], paged.spec, harness.eps)
        assert_close("The output", _attend_all(paged, q), *expected)

    @over(Axis.PACKED_CACHES, {"": None}, spread=True)
    def test_turboquant_refuses_what_does_not_fit(self, harness: Harness, case: None) -> None:
        paged = _one_head(harness, 16, 4)
        planes, misfits = paged.cache.planes, [_one_head(harness, 12, 4)]
        other = next(each for each in oracle.BITS if each is not paged.cache.dtype)
        for cache in (
            *(attrs.evolve(paged.cache, dtype=dtype) for dtype in (other, KVDType.FLOAT16)),
            *(
                attrs.evolve(paged.cache, planes={**planes, k: v[..., 1:]})
                for k, v in planes.items()
            ),
            attrs.evolve(paged.cache, planes={**planes, "value_codes": planes["value_codes"][1:]}),
        ):
            misfits.append(copy.copy(paged))
            misfits[-1].cache = cache
        for misfit in misfits:
            for bind in (bind_store, bind_attend):
                with pytest.raises(HexinferError):
                    bind(misfit)
        for bind in (bind_store, bind_attend):
            with pytest.raises(HexinferError):
                bind(paged).run(StepShape(paged.rows + 1, 1))


def bind_store(paged: Paged) -> Command:
    harness, spec = paged.harness, paged.spec
    qkv, rope = (
        harness.empty(paged.rows, paged.qkv_width),
        harness.put(torch.ones(4, spec.head_size)),
    )
    return paged.backend.store(qkv, spec, paged.batch, paged.cache, rope=rope)


def bind_attend(paged: Paged) -> Command:
    q, out = (paged.harness.empty(paged.rows, paged.query_width) for _ in range(2))
    return paged.backend.attend(q, paged.spec, paged.batch, paged.cache, out)
