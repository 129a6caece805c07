"""What the contracts leave out of the recurrent kernels, in Triton's interpreter."""

import pytest
import torch

from hexinfer.adapters.cuda.tuning import choose_tuning
from hexinfer.domain.model.recurrent import ConvSpec, ScanSpec
from hexinfer.ports.ops.recurrent import CAUSAL_CONV, DELTA_RULE, MAMBA_SCAN
from hexinfer.wiring import open_runtime
from support.recurrent import RecurrentWorkload
from support.triton_ops import host_adapter

SCAN = ScanSpec(heads=2, key_heads=1, key_size=32, value_size=16)
SPECS = {CAUSAL_CONV: ConvSpec(channels=32, taps=4), DELTA_RULE: SCAN, MAMBA_SCAN: SCAN}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.mark.parametrize("op", SPECS)
def test_prompts_resume_in_place_among_single_tokens_and_leave_snapshots_anywhere(op):
    """One processor has fewer lanes than there are prompts."""
    runtime = open_runtime(host_adapter(choose_tuning((8, 0), 163 << 10, 1)))
    runs = [(1, []), (150, [1, 63, 70, 71]), (17, []), (16, [3]), (64, [])]
    assert RecurrentWorkload(runtime, op, SPECS[op], runs, torch.float16).worst_error() < 2e-3
