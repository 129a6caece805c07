"""The contracts of latent attention and experts catch each fault put into the reference ops."""

import attrs
import pytest
import torch

from hexinfer.adapters import reference
from hexinfer.adapters.reference import latent
from hexinfer.adapters.reference.ops import experts
from hexinfer.domain import REFERENCE_SPARSE_MLA, DType, KVDType, Layout
from hexinfer.testing import AdapterContract
from hexinfer.testing.contracts.experts import _MIXTURES
from hexinfer.testing.contracts.latent import _CONTEXTS
from hexinfer.testing.harness.harness import Harness
from hexinfer.testing.harness.variants import Variant

SUITE = AdapterContract()
DENSE = (SUITE.test_latents_are_stored_and_attended_to_on_a_mixed_batch,)
SPARSE = (SUITE.test_sparse_latents_are_indexed_selected_and_attended_to,)
TIES = (SUITE.test_sparse_latents_of_equal_score_go_to_the_earliest, _CONTEXTS["long"])
ROUTED = (
    SUITE.test_experts_are_routed_weighed_and_added,
    _MIXTURES["sigmoid_biased"]._replace(rows=20),
)


def routing(**changes):
    return lambda real: lambda x, router, spec: real(x, router, attrs.evolve(spec, **changes))


def unscaled(real):
    return lambda cache, *rest: real(attrs.evolve(cache, key_scale=1.0), *rest)


def one_percent_sharper(real):
    return lambda spec, expansion: real(attrs.evolve(spec, scale=spec.scale * 1.01), expansion)


def latest_first(real):
    return lambda scores, **how: scores.shape[-1] - 1 - real(scores.flip(-1), **how)


FAULTS = {
    "never interleaves": (
        DENSE,
        latent,
        "_rotate",
        lambda f: lambda x, a, *_, **__: f(x, a, False),
    ),
    "always interleaves": (SPARSE, latent, "_rotate", lambda f: lambda x, a, **_: f(x, a, True)),
    "drops the fp8 scale": (DENSE, latent, "_read", unscaled),
    "is a little sharp": (DENSE, latent, "_attention", one_percent_sharper),
    "has no relu": (SPARSE, torch.Tensor, "relu", lambda _: lambda x: x),
    "ties go to the latest": (TIES, torch.Tensor, "argsort", latest_first),
    "ignores groups": (ROUTED, experts, "_route", routing(chosen_groups=5)),
    "ranks a group by one": (ROUTED, experts, "_route", routing(group_leaders=1)),
    "does not normalise": (ROUTED, experts, "_route", routing(normalized=False)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_catches(fault, monkeypatch):
    (contract, *case), owner, name, spoil = FAULTS[fault]
    variant = Variant(
        dtype=DType.FLOAT32,
        linear_backend="torch",
        backend=REFERENCE_SPARSE_MLA,
        kv_dtype=KVDType.FP8_E4M3,
        layout=Layout.NHD,
    )
    contract(Harness(reference.hexinfer_adapter(), variant, 1), *case)
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises(AssertionError, match=r"should be|Row \d+"):
        contract(Harness(reference.hexinfer_adapter(), variant, 1), *case)
