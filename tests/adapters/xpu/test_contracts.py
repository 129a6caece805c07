"""The contract suite, through the XPU adapter."""

import pytest

from hexinfer.testing import AdapterContract
from support.sycl import HAS_GPU, UNDER_TEST, AttentionOnly

pytestmark = pytest.mark.usefixtures("device")


def without_a_gpu_only(*words):
    """Keeps the tests that have one of these words in their names."""

    def narrow(suite):
        for name in () if HAS_GPU else dir(suite):
            if name.startswith("test_") and not any(word in name for word in words):
                setattr(suite, name, None)
        return suite

    return narrow


@without_a_gpu_only("store", "attend", "attention", "mirror", "zeros", "facts", "replay_with")
class TestFlashAttention(AdapterContract):
    adapter = AttentionOnly()
    attention_backends = ("flash_attn",)
    exhaustive = True


# Triton's interpreter misrounds what it casts to bfloat16 and fp8, and sums bfloat16 wrongly. These
# tests store only values that every format holds exactly. A GPU runs the whole suite, on every op.
@without_a_gpu_only(
    "fp8_stores",
    "reads_what_earlier_steps_stored",
    "on_a_mixed_batch",
    "a_fused_layer_mixes_formats",
    "experts_read_grouped_layers",
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
class TestTriton(AdapterContract):
    adapter = UNDER_TEST
    attention_backends = (
        ("triton_attn", "turboquant", "mla_sparse") if HAS_GPU else ("triton_attn",)
    )
    dtypes = None if HAS_GPU else ("float16",)
    kv_dtypes = None if HAS_GPU else ("bfloat16", "fp8_e4m3", "fp8_e5m2")
