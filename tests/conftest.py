import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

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
