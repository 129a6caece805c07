import contextlib
import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from hexinfer.domain.errors import UnavailableError

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

for variable in ("HEXINFER_KV_CACHE_LAYOUT", "VLLM_KV_CACHE_LAYOUT", "HEXINFER_CPU_ISA"):
    os.environ.pop(variable, None)
# Tests expect the bits that all processors share. test_bfloat16_tiles.py has AMX's own.
if Path("/proc/cpuinfo").exists() and "amx_bf16" in Path("/proc/cpuinfo").read_text():
    from hexinfer.adapters.shared.native import usable_isas

    with contextlib.suppress(UnavailableError):
        os.environ["HEXINFER_CPU_ISA"] = usable_isas()[0]
# A shell's background jobs ignore Ctrl-C, and so would the processes that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A float32 Llama with a byte tokenizer. Do not change it: take `model_copy`."""
    from support.models import save_byte_tokenizer, save_tiny_model

    folder = save_tiny_model(tmp_path_factory.mktemp("tiny"))
    save_byte_tokenizer(folder)
    return folder


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")
