"""What an adapter must refuse with a `HexinferError`, before it harms any memory."""

import copy
from collections.abc import Callable, Mapping

import attrs
import pytest
import torch
from torch import Tensor

from ...domain import AttentionSpec, HexinferError, KVDType, Layout
from ...domain.dtypes import MODEL_DTYPES
from ...domain.model.quantization.schemes import MAX_INT8_INPUTS
from ...ports import Command, InputQuantization, Norm, StepShape, Weight
from ...ports.tensors import torch_dtype
from ..harness.harness import Harness
from ..harness.paged import Paged, Span
from ..harness.variants import Axis, over
from ..oracles.sample import Row
from .attention import rope_table
from .linear import float_weight, int8_weight
from .sample import Sampler

_SPEC = AttentionSpec(4, 2, 16)


def refuses(attempts: Mapping[str, Callable[[], object]]) -> None:
    __tracebackhide__ = True
    for what, attempt in attempts.items():
        try:
            attempt()
        except HexinferError:
            continue
        pytest.fail(f"It accepted {what}.")


def _refuses_entry(
    harness: Harness, command: Command, shape: StepShape, tensor: Tensor, bad: int
) -> None:
    first = (0,) * tensor.dim()
    good, tensor[first] = int(tensor[first]), bad
    with pytest.raises(HexinferError):
        command.run(shape)
        harness.wait()
    tensor[first] = good


def _bind_attention(paged: Paged, dtype: torch.dtype | None = None) -> list[Callable[[], Command]]:
    harness, where = paged.harness, (paged.spec, paged.batch, paged.cache)
    qkv = harness.put(harness.normal(paged.rows, paged.qkv_width, dtype=dtype))
    out = harness.empty(paged.rows, paged.query_width, dtype=dtype)
    rope = harness.put(rope_table(harness, 20, paged.spec.head_size))
    return [
        lambda: paged.backend.store(qkv, *where, rope=rope),
        lambda: paged.backend.attend(qkv[:, : paged.query_width], *where, out),
    ]


def _refuses_attention(what: str, paged: Paged, dtype: torch.dtype | None = None) -> None:
    store, attend = _bind_attention(paged, dtype)
    refuses({f"{what} in store": store, f"{what} in attend": attend})


def _needs_host(harness: Harness) -> None:
    if not harness.platform.host_memory:
        pytest.skip("a kernel on an accelerator cannot raise")


class RefusalContract:
    @over(Axis.INT8)
    def test_bad_weights_are_refused(self, harness: Harness) -> None:
        pack, good = harness.runtime.linear.pack, float_weight(harness, 8, 16)
        gated, taller = harness.runtime.gated_linear, float_weight(harness, 9, 16)
        refuses(
            {
                "no weights": lambda: pack([]),
                "parts of two widths": lambda: pack([good, float_weight(harness, 8, 17)]),
                "a short bias": lambda: pack([attrs.evolve(good, bias=torch.zeros(7))]),
                "a gate and up of two shapes": lambda: gated.pack(good, taller),
            }
        )

    @over(Axis.INT8)
    def test_bad_int8_weights_are_refused(self, harness: Harness) -> None:
        pack, int8 = harness.runtime.linear.pack, int8_weight(harness, 8, 16, InputQuantization())
        zero_scale = attrs.evolve(int8, inputs=InputQuantization(scale=0.0))
        too_wide = int8_weight(harness, 1, MAX_INT8_INPUTS + 1, InputQuantization())
        refuses(
            {
                "int8 with no scale": lambda: pack([Weight(values=int8.values)]),
                "an input scale of 0": lambda: pack([zero_scale]),
                "an int8 sum that may overflow": lambda: pack([too_wide]),
            }
        )

    @over(Axis.INT8)
    def test_tensors_that_do_not_fit_the_weights_are_refused(self, harness: Harness) -> None:
        linear, gated, embed = (
            harness.runtime.linear,
            harness.runtime.gated_linear,
            harness.runtime.embed,
        )
        part = float_weight(harness, 16, 16)
        weight, pair = linear.pack([part]), gated.pack(part, part)
        x, out, narrow = (
            harness.put(harness.normal(4, 16)),
            harness.empty(4, 16),
            harness.empty(4, 15),
        )
        tokens, short_norm = harness.ints([0] * 4), Norm(harness.put(torch.ones(15)), 1e-5)
        refuses(
            {
                "a narrow x": lambda: linear.bind(narrow, weight, out),
                "a narrow out": lambda: linear.bind(x, weight, narrow),
                "a narrow residual": lambda: linear.bind(x, weight, out, residual=narrow),
                "a short norm": lambda: linear.bind(x, weight, out, norm=short_norm),
                "x as out": lambda: linear.bind(x, weight, x),
                "a transposed x": lambda: linear.bind(harness.empty(16, 4).T, weight, out),
                "an int32 x": lambda: linear.bind(x.int(), weight, out),
                "int64 rows": lambda: linear.bind(x, weight, out, rows=tokens.long()),
                "another op's weight": lambda: linear.bind(x, pair, out),
                "a weight that is not gated": lambda: gated.bind(x, weight, out),
                "a narrow gated out": lambda: gated.bind(x, pair, narrow),
                "int64 tokens": lambda: embed.bind(tokens.long(), x, out),
                "a narrow embedding": lambda: embed.bind(tokens, x, narrow),
                "more rows than x has": lambda: linear.bind(x, weight, out).run(StepShape(5)),
                "more rows than gated x has": lambda: gated.bind(x, pair, out).run(StepShape(5)),
                "more tokens than are bound": lambda: embed.bind(tokens, x, out).run(StepShape(5)),
            }
        )

    def test_sample_refuses_tensors_that_do_not_fit(self, harness: Harness) -> None:
        sampler, bind = Sampler.of(harness, 40), harness.runtime.sample.bind
        logits, settings, results = sampler.logits, sampler.settings, sampler.results
        short_mask = attrs.evolve(settings, masks=settings.masks[:, :1])
        refuses(
            {
                "too large a vocabulary": lambda: bind(logits, settings, results, vocabulary=41),
                "16-bit logits": lambda: bind(logits.half(), settings, results, vocabulary=40),
                "a short mask": lambda: bind(logits, short_mask, results, vocabulary=40),
                "more rows than are bound": lambda: sampler.command.run(StepShape(9, 9, 9)),
            }
        )

    @over(Axis.BACKENDS)
    def test_attention_refuses_a_cache_that_does_not_fit(self, harness: Harness) -> None:
        paged = Paged(harness, _SPEC, [20])
        first, *others = paged.cache.planes.items()
        misfits = {"a missing plane": [], "a narrow plane": [(first[0], first[1][..., :-1])]}
        for what, planes in misfits.items():
            misfit = copy.copy(paged)
            misfit.cache = attrs.evolve(paged.cache, planes=dict(planes + others))
            _refuses_attention(what, misfit)
        for bind in _bind_attention(paged):
            with pytest.raises(HexinferError):
                bind().run(StepShape(paged.rows + 1, 1))

    @over(Axis.BACKENDS)
    def test_attention_refuses_whatever_it_does_not_declare(self, harness: Harness) -> None:
        declared, variant = harness.variant.backend, harness.variant
        for dtype in KVDType:
            if dtype not in declared.kv_dtypes:
                # A dense backend's `cache_spec` has no planes for TurboQuant, so any will do.
                harness.variant = (
                    variant if dtype.is_turboquant else attrs.evolve(variant, kv_dtype=dtype)
                )
                paged = Paged(harness, _SPEC, [20])
                paged.cache = attrs.evolve(paged.cache, dtype=dtype)
                _refuses_attention(f"a {dtype} cache", paged)
        for layout in Layout:
            if layout not in declared.layouts:
                harness.variant = attrs.evolve(variant, layout=layout)
                _refuses_attention(f"the {layout} layout", Paged(harness, _SPEC, [20]))
        harness.variant = variant
        if declared.max_head_size is not None:
            wide = AttentionSpec(1, 1, declared.max_head_size + 2)
            _refuses_attention(f"head size {wide.head_size}", Paged(harness, wide, [20]))
        for each in () if harness.platform.float32_activations else MODEL_DTYPES:
            if each not in declared.dtypes:
                _refuses_attention(
                    f"{each} queries", Paged(harness, _SPEC, [20]), torch_dtype(each)
                )

    def test_a_host_refuses_a_token_or_row_out_of_range(self, harness: Harness) -> None:
        _needs_host(harness)
        x, out, ids = (
            harness.put(harness.normal(4, 16)),
            harness.empty(4, 16),
            harness.ints([0] * 4),
        )
        linear, shape = harness.runtime.linear, StepShape(4, 1, 1)
        head = linear.bind(x, linear.pack([float_weight(harness, 16, 16)]), out, rows=ids)
        sampler = Sampler.of(harness, 40)
        sampler.set([Row(edits={3: (2.0, 0.0)})])
        for bad in (-2, 4, 2**31 - 1):
            _refuses_entry(harness, harness.runtime.embed.bind(ids, x, out), shape, ids, bad)
            _refuses_entry(harness, head, shape, ids, bad)
        for name in ("target", "logprobs", "edit_tokens", "edit_starts", "edit_counts"):
            for bad in (-2, 65, 2**31 - 1):
                _refuses_entry(
                    harness, sampler.command, shape, getattr(sampler.settings, name), bad
                )

    @over(Axis.BACKENDS)
    def test_a_host_refuses_a_slot_block_or_length_out_of_range(self, harness: Harness) -> None:
        _needs_host(harness)
        paged = Paged(harness, _SPEC, [20])
        shape, batch = paged.step([Span(20, 20)]), paged.batch
        store, attend = (bind() for bind in _bind_attention(paged))
        for command, tensor, too_large in (
            (store, batch.slots, paged.blocks * paged.block_size),
            (store, batch.positions, 20),
            (attend, batch.block_tables, paged.blocks),
            (attend, batch.lengths, batch.block_tables.shape[1] * paged.block_size + 1),
            (attend, batch.query_starts, 3),
            (attend, batch.query_counts, 21),
        ):
            for bad in (-2, too_large, 2**31 - 1):
                _refuses_entry(harness, command, shape, tensor, bad)
