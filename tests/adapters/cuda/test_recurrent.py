"""The recurrent ops with heads of the real size, and in a pool that 32 bits cannot index."""

import attrs
import pytest
import torch

from hexinfer.ports.ops.recurrent import MAMBA_SCAN
from support.recurrent import NEMOTRON_H, QWEN3_5, RecurrentWorkload

SPECS = QWEN3_5 | {MAMBA_SCAN: attrs.evolve(NEMOTRON_H, heads=8, key_heads=2)}
RUNS = [(1, []), (270, [1, 63, 70, 71]), (17, []), (4, [0, 1, 2])]


@pytest.mark.parametrize("op", SPECS)
def test_prompts_drafts_and_single_tokens_match_float64(runtime, op):
    unused = 2**33 // SPECS[op].state.bytes + 1
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("the pool needs 10 GiB")
    workload = RecurrentWorkload(runtime, op, SPECS[op], RUNS, torch.bfloat16, unused)
    assert workload.worst_error() < 1.6e-2
