"""TurboQuant's kernels, compiled for each GPU in a preset and a head size that tests it."""

import pytest
from adapters.triton.test_compiled import adapter, compiled  # noqa: F401

from hexinfer.domain import AttentionSpec
from hexinfer.testing.contracts.turboquant import bind_attend, bind_store
from hexinfer.testing.harness.paged import Paged
from support.turboquant import packed_rig

CASES = [
    ("sm_75", "4bit_nc", "float16", 256),
    ("sm_80", "4bit_nc", "bfloat16", 40),
    ("sm_86", "3bit_nc", "bfloat16", 64),
    ("sm_89", "k8v4", "float16", 80),
    ("sm_90", "4bit_nc", "bfloat16", 128),
    ("sm_120", "k8v4", "bfloat16", 64),
    ("gfx942", "k3v4_nc", "bfloat16", 128),
]


@pytest.mark.parametrize(("gpu", "preset", "dtype", "size"), CASES)
def test_the_packed_layers_fit(gpu, preset, dtype, size, compiled):  # noqa: F811
    # A window leaves prefill one loop of its two, which saves a third of the time.
    window = None if gpu == "sm_90" else 4096
    paged = Paged(
        packed_rig(adapter(gpu), f"turboquant_{preset}", dtype),
        AttentionSpec(32, 8, size, window),
        [40],
    )
    bind_store(paged)
    bind_attend(paged)
    if gpu == "sm_90":
        code = next(kernel.asm["ttgir"] for kernel in compiled if kernel.name == "decode")
        # Decode's speed rests on this: codes, gains and ranges are all fetched a tile ahead.
        copied = {
            line.split("!tt.ptr<")[1][:3] for line in code.splitlines() if "async_copy" in line
        }
        assert copied == {"i16", "i32"}
        assert "!tt.ptr<f16>, #" not in code
