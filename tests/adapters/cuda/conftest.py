"""`scripts/test-cuda` runs these, and fails if there is no GPU."""

import pytest
import torch

from hexinfer.wiring import open_runtime

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture
def runtime():
    return open_runtime("cuda")
