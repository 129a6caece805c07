"""The contracts of latent attention, dense and sparse."""

import attrs
import pytest
import torch

from ...domain import HexinferError, IndexerSpec, KVDType, LatentSpec
from ...ports import LayerNorm, StepShape
from ..harness.harness import EPS32, Harness, assert_close
from ..harness.paged import Span
from ..harness.paged_latents import MIXED, SMALL, PagedLatents, Workload, rows_of
from ..harness.variants import Axis, over
from ..oracles import latent as oracle
from ..oracles.linear import Expected, normed
from .attention import rope_table

_REAL = LatentSpec(heads=16, latent_size=512, rotary_size=64, key_size=128, value_size=128)
_RAGGED = LatentSpec(
    heads=17, latent_size=42, rotary_size=6, key_size=5, value_size=7, interleaved=False, scale=0.2
)
_SHAPES = {
    "ragged": Workload(_RAGGED, block_size=5, indexer=IndexerSpec(17, 10, 7)),
    "deepseek": Workload(_REAL, (Span(35, 2),), 32, IndexerSpec(64, 128, 20)),
}
_CONTEXTS = {
    "long": Workload(SMALL, (Span(701, 1), Span(290, 3), Span(2, 1)), 48, IndexerSpec(3, 16, 300)),
    "lone": Workload(SMALL, (Span(2500, 1),), indexer=IndexerSpec(3, 16, 520)),
}


def _hold_store(paged: PagedLatents, workload: Workload) -> None:
    """Binds once, then stores two different steps and an empty one."""
    harness, spec = paged.harness, paged.spec
    rope = rope_table(harness, max(span.length for span in workload.spans), spec.rotary_size)
    q, compressed = paged.buffer(spec.heads * spec.query_size), paged.buffer(spec.head_size)
    norm, planes = harness.norm(spec.latent_size), paged.cache.planes
    command = paged.latent.store(q, compressed, *paged.where, rope=harness.put(rope), norm=norm)
    for step in (workload.spans, [Span(span.length, 1) for span in workload.spans]):
        paged.shuffle()
        shape = paged.step(step)
        paged.batch.slots[1] = -1
        heads, given = (harness.normal(shape.tokens, each.shape[1]) for each in (q, compressed))
        given[0, -1] = 500  # too large for fp8_e4m3, which must saturate
        q[: shape.tokens], compressed[: shape.tokens] = heads, given
        harness.run(command, shape, [q[: shape.tokens], planes["latent"], planes["rotary"]])

        angles = rope[paged.batch.positions[: shape.tokens].cpu()]
        heads, rotary = heads.unflatten(1, (spec.heads, -1)), slice(-spec.rotary_size, None)
        expected = oracle.turned(heads, angles, rotary, spec.interleaved, harness.eps)
        assert_close("q", q[: shape.tokens].reshape(heads.shape), *expected)
        latent, key = given[:, None].split([spec.latent_size, spec.rotary_size], -1)
        latent = normed(latent, norm)
        paged.hold_plane(
            "latent", shape, Expected(latent, (harness.eps + 8 * EPS32) * latent.abs())
        )
        paged.hold_plane(
            "rotary", shape, oracle.turned(key, angles, rotary, spec.interleaved, harness.eps)
        )
    harness.run(command, StepShape(0))


def _hold_attend(paged: PagedLatents, workload: Workload, sharpness: float = 2) -> None:
    """Binds once, then attends in two steps with different tables, and in an empty one."""
    harness = paged.harness
    q, out, expansion = paged.attention_tensors()
    command = paged.latent.attend(q, *paged.where, out, expansion=expansion)
    # The second has no more tokens than sequences, as a decode step has, and is none.
    for step in (workload.spans, [Span(min(150, workload.spans[0].length - 2), 2)]):
        paged.shuffle()
        shape = paged.step(step)
        q.copy_(harness.normal(*q.shape, scale=sharpness))
        expected = [
            (sequence, rows, paged.fill_and_expect(sequence, q[rows], visible, expansion))
            for sequence, rows, visible in rows_of(step)
        ]
        # A row and two sequences more than there are is padding, as when a shape is rounded up.
        padded = StepShape(shape.tokens + 1, shape.sequences + 2)
        harness.run(command, padded, [out[: padded.tokens]])
        for sequence, rows, result in expected:
            assert_close(f"Sequence {sequence}'s output", out[rows], *result)
    harness.run(command, StepShape(0))


def _hold_index_store(paged: PagedLatents, workload: Workload) -> None:
    harness, spec, size = paged.harness, paged.spec, workload.indexer.head_size
    rope = rope_table(harness, max(span.length for span in workload.spans), spec.rotary_size)
    norm = LayerNorm(
        harness.put(harness.between(0.5, 1.5, size)),
        harness.put(harness.between(-1, 1, size)),
        0.25,
    )
    q, keys = paged.buffer(workload.indexer.heads * size), paged.buffer(size)
    command = paged.sparse.store_index(q, keys, *paged.where, rope=harness.put(rope), norm=norm)
    shape = paged.step(workload.spans)
    paged.batch.slots[1] = -1
    heads, given = harness.normal(shape.tokens, q.shape[1]), harness.normal(shape.tokens, size) + 1
    q[: shape.tokens], keys[: shape.tokens] = heads, given
    harness.run(command, shape, [q[: shape.tokens], paged.cache.planes["index"]])

    angles, rotary = rope[paged.batch.positions[: shape.tokens].cpu()], slice(spec.rotary_size)
    heads = heads.unflatten(1, (-1, size))
    expected = oracle.turned(heads, angles, rotary, False, harness.eps)
    assert_close("q", q[: shape.tokens].reshape(heads.shape), *expected)
    key = oracle.turned(
        oracle.layer_normed(given, norm)[:, None], angles, rotary, False, harness.eps
    )
    slack = harness.eps * key.value.abs() + 16 * EPS32  # the mean and the bias cancel
    paged.hold_plane("index", shape, Expected(key.value, key.tolerance + slack))
    harness.run(command, StepShape(0))


def _hold_select(paged: PagedLatents, workload: Workload, *, whole: bool = False) -> None:
    """With `whole`, every score is a small whole number: exact, and often tied."""
    harness, (heads, size, top_k) = paged.harness, attrs.astuple(workload.indexer)
    q, weights = paged.buffer(heads * size), paged.buffer(heads)
    selected = paged.buffer(top_k, torch.int32)
    command = paged.sparse.select(q, weights, *paged.where, selected)
    shape = paged.step(workload.spans)
    for each in (q, weights):
        each.copy_(harness.integers(-1, 2, *each.shape) if whole else harness.normal(*each.shape))
    held = [
        paged.fill("index", at, span.length, whole=whole) for at, span in enumerate(workload.spans)
    ]
    selected.fill_(7)
    padded = StepShape(shape.tokens + 1, shape.sequences + 1)
    harness.run(command, padded, [selected[: padded.tokens]])

    assert (selected[shape.tokens] == -1).all(), "A row of padding selects something."
    for sequence, rows, visible in rows_of(workload.spans):
        for row, seen in enumerate(visible.sum(1).tolist(), start=rows.start):
            scores, slack = oracle.index_scores(
                q[row], weights[row], held[sequence][:seen], harness.eps
            )
            slots, found = paged.slots(sequence, torch.arange(seen)), selected[row].cpu()
            taken, count = torch.isin(slots, found), min(seen, top_k)
            listed = slots[taken].tolist() + [-1] * (top_k - count)
            assert found.tolist() == listed, f"Row {row} is not {count} of its slots, in order."
            if whole:
                best = sorted(range(seen), key=(-scores).tolist().__getitem__)[:top_k]
                assert taken.nonzero()[:, 0].tolist() == sorted(best), f"Row {row} is not the best."
            elif seen > top_k:
                worst, missed = (scores + slack)[taken].min(), (scores - slack)[~taken].max()
                assert worst >= missed, f"Row {row} takes a score of {worst}, and not {missed}."
    harness.run(command, StepShape(0))


def _hold_attend_selected(paged: PagedLatents, workload: Workload) -> None:
    harness, spec, top_k = paged.harness, paged.spec, workload.indexer.top_k
    q, out, expansion = paged.attention_tensors()
    selected = paged.buffer(top_k, torch.int32)
    command = paged.sparse.attend_selected(q, spec, selected, paged.cache, out, expansion=expansion)
    shape, expected = paged.step(workload.spans), []
    q.copy_(harness.normal(*q.shape, scale=2))
    for sequence, rows, visible in rows_of(workload.spans):
        for row, seen in enumerate(visible, start=rows.start):
            seen[harness.shuffled(int(seen.sum()))[top_k:]] = False
            selected[row, : int(seen.sum())].copy_(paged.slots(sequence, seen.nonzero()[:, 0]))
        expected.append(
            (sequence, rows, paged.fill_and_expect(sequence, q[rows], visible, expansion))
        )
    harness.run(command, StepShape(shape.tokens + 1, shape.sequences), [out[: shape.tokens + 1]])
    for sequence, rows, result in expected:
        assert_close(f"Sequence {sequence}'s output", out[rows], *result)
    harness.run(command, StepShape(0))


class LatentContract:
    @over(Axis.LATENT_CACHES)
    def test_latents_are_stored_and_attended_to_on_a_mixed_batch(self, harness: Harness) -> None:
        workload = Workload(spans=MIXED)
        _hold_store(PagedLatents(harness, workload), workload)
        _hold_attend(PagedLatents(harness, workload), workload)

    @over(Axis.LATENT_CACHES, _SHAPES | _CONTEXTS, spread=True)
    def test_latents_are_stored_and_attended_to_at_any_shape(
        self, harness: Harness, case: Workload
    ) -> None:
        _hold_store(PagedLatents(harness, case), case)
        _hold_attend(PagedLatents(harness, case), case)

    @over(Axis.LATENT_CACHES, {"sharp": Workload(spans=(Span(300, 1), Span(9, 2)))}, spread=True)
    def test_latent_attention_takes_scores_too_large_to_exponentiate(
        self, harness: Harness, case: Workload
    ) -> None:
        _hold_attend(PagedLatents(harness, case), case, sharpness=200)

    @over(Axis.SPARSE_CACHES)
    def test_sparse_latents_are_indexed_selected_and_attended_to(self, harness: Harness) -> None:
        workload = Workload(spans=(Span(14, 5), Span(33, 1), Span(5, 0), Span(1, 1)))
        for hold in (_hold_index_store, _hold_select, _hold_attend_selected):
            hold(PagedLatents(harness, workload), workload)

    @over(Axis.SPARSE_CACHES, _SHAPES | _CONTEXTS, spread=True)
    def test_sparse_latents_take_any_shape(self, harness: Harness, case: Workload) -> None:
        _hold_index_store(PagedLatents(harness, case), case)
        _hold_select(PagedLatents(harness, case), case)
        _hold_attend_selected(PagedLatents(harness, case), case)

    @over(Axis.SPARSE_CACHES, _CONTEXTS, spread=True)
    def test_sparse_latents_of_equal_score_go_to_the_earliest(
        self, harness: Harness, case: Workload
    ) -> None:
        _hold_select(PagedLatents(harness, case, scale=0.5), case, whole=True)

    @over(Axis.LATENT_CACHES, {"small": Workload()}, spread=True)
    def test_latent_attention_refuses_what_does_not_fit(
        self, harness: Harness, case: Workload
    ) -> None:
        paged = PagedLatents(harness, case)
        spec, batch, cache = paged.where
        q, out, expansion = paged.attention_tensors()
        fitting = {"queries": q, "cache": cache, "out": out, "expansion": expansion}
        narrow = {**cache.planes, "rotary": cache.planes["rotary"][..., 1:]}
        for misfit in (
            {"queries": q[:, 1:]},
            {"out": out[:, 1:]},
            {"expansion": expansion[1:]},
            {"cache": attrs.evolve(cache, planes=narrow)},
            {"cache": attrs.evolve(cache, planes={"latent": cache.planes["latent"]})},
            {"cache": attrs.evolve(cache, dtype=KVDType.INT8_PER_TOKEN_HEAD)},
        ):
            with pytest.raises(HexinferError):
                paged.latent.attend(spec=spec, batch=batch, **fitting | misfit)  # type: ignore[arg-type]
        command = paged.latent.attend(q, *paged.where, out, expansion=expansion)
        with pytest.raises(HexinferError):
            command.run(StepShape(paged.rows + 1, 1))
        if harness.platform.host_memory:
            shape = paged.step(case.spans)
            batch.block_tables[0, 0] = paged.blocks
            with pytest.raises(HexinferError):
                command.run(shape)
