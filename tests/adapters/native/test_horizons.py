"""Prefix-LM in the native attention. The contracts hold its results to float64."""

import attrs
import pytest
import torch

from hexinfer.adapters.cpu_portable import hexinfer_adapter
from hexinfer.domain import AttentionSpec, DType, HexinferError, KVDType, Layout
from hexinfer.testing.harness.harness import Harness
from hexinfer.testing.harness.paged import Paged, Span
from hexinfer.testing.harness.variants import Variant

pytestmark = pytest.mark.native
LENGTH, QUERIES = 300, 200


@pytest.fixture
def attend():
    """Attends for the last 200 of 300 tokens, which make three tiles and three segments."""
    adapter = hexinfer_adapter()
    variant = Variant(
        dtype=DType.FLOAT32,
        linear_backend="native",
        backend=adapter.platform.backends[0],
        kv_dtype=KVDType.FLOAT32,
        layout=Layout.HND,
    )
    harness = Harness(adapter, variant, threads=2)
    paged, q = Paged(harness, AttentionSpec(2, 1, 16), [LENGTH]), harness.normal(QUERIES, 32)
    for plane in paged.cache.planes.values():
        plane.copy_(harness.normal(*plane.shape))
    shape = paged.step([Span(LENGTH, QUERIES)])

    def run(horizons):
        batch, out = attrs.evolve(paged.batch, horizons=horizons), torch.empty_like(q)
        paged.backend.attend(q, paged.spec, batch, paged.cache, out).run(shape)
        return out

    return run


def own_positions():
    return torch.arange(LENGTH - QUERIES, LENGTH, dtype=torch.int32)


def test_one_tokens_horizon_changes_no_bit_of_any_other(attend):
    horizons = own_positions()
    horizons[3] = LENGTH - 1
    changed = (attend(horizons) != attend(None)).any(1)
    assert changed.nonzero().flatten().tolist() == [3]


@pytest.mark.parametrize("bad", [-1, LENGTH - QUERIES - 1, LENGTH, 2**31 - 1])
def test_a_horizon_behind_its_token_or_past_its_sequence_is_refused(attend, bad):
    horizons = own_positions()
    horizons[0] = bad
    with pytest.raises(HexinferError, match=r"horizons\[0\]"):
        attend(horizons)


def test_too_few_horizons_are_refused(attend):
    with pytest.raises(HexinferError, match="horizons has 199"):
        attend(own_positions()[:-1])
