"""TurboQuant at sizes that the contracts are too small to reach, and in a whole model."""

import pytest
import triton

from hexinfer import LLM
from hexinfer.adapters.cuda import CudaAdapter
from hexinfer.domain import AttentionSpec, KVDType, kv_dtype_refusal
from hexinfer.testing.contracts.attention import Workload
from hexinfer.testing.contracts.turboquant import hold_attend
from hexinfer.testing.harness.paged import Span
from support.models import oracle_logprobs, random_prompt
from support.turboquant import (
    PRESETS,
    chosen,
    packed_rig,
    quantised_logprobs,
    save_deep_model,
    scored_answer,
)


def require(*dtypes):
    for dtype in dtypes:
        if refusal := kv_dtype_refusal(KVDType(dtype), CudaAdapter().probe()):
            pytest.skip(refusal)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_ragged_batch_of_packed_heads_matches_float64(preset):
    require("bfloat16", preset)
    spans = [
        Span(9000, 1),
        Span(300, 300),
        Span(900, 133),
        *(Span(50 * n + 1, 1) for n in range(9)),
    ]
    hold_attend(
        packed_rig(CudaAdapter(), preset, "bfloat16"), Workload(AttentionSpec(32, 8, 128), spans)
    )


@pytest.mark.parametrize("size", [16, 64, 96, 256])
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_right_at_every_width(preset, size):
    """The contracts take one preset for each size, and each pair compiles to other products."""
    require("bfloat16", preset)
    workload = Workload(AttentionSpec(6, 2, size), [Span(700, 1), Span(200, 90), Span(3, 1)])
    hold_attend(packed_rig(CudaAdapter(), preset, "bfloat16"), workload)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_model_follows_transformers_in_graphs_and_compiles_nothing_more(
    preset, tmp_path, monkeypatch
):
    require(preset)
    model = save_deep_model(tmp_path)
    options = {"kv_cache_memory_bytes": "16MiB", "max_num_batched_tokens": 16, "max_num_seqs": 2}
    with LLM(model, device="cuda", kv_cache_dtype=preset, **options) as llm:
        assert (llm.plan.attention_backend, llm.plan.graphs) == ("turboquant", True)
        monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: pytest.fail("It compiles."))
        ids, found = scored_answer(llm, random_prompt(19), 5)
    # A coordinate at the very edge of a level may fall either way, so this is no test of bits.
    expected = chosen(quantised_logprobs(model, ids, preset), ids)
    lost = (expected - chosen(oracle_logprobs(model, ids), ids)).norm()
    assert (found - expected).norm() < 0.1 * lost
