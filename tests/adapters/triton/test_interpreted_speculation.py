"""A head's ops in Triton's interpreter: its taps, gathers and joins."""

from hexinfer.adapters.shared.triton.tuning import Tuning
from support.drafting_devices import assert_drafts
from support.triton_ops import host_adapter


def test_an_eagle3_head_follows_its_oracle(tiny_model, tmp_path):
    adapter = host_adapter(Tuning(shared_memory=64 << 10, processors=4))
    plan = assert_drafts("eagle3", tiny_model, tmp_path, sequences=1, tokens=6, adapters=[adapter])
    assert plan.draft.decisions["reference_ops"].value == "none"
