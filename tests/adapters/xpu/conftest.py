"""These tests need `scripts/test-xpu`, and fail without it."""

import pytest
import torch

from support.fake_xpu import FakeXpu
from support.interpreter import patch_once_a_launch
from support.sycl import HAS_GPU, cpu_queue

patch_once_a_launch()


def pytest_terminal_summary(terminalreporter):
    device = torch.xpu.get_device_name() if HAS_GPU else "the SYCL CPU device, and no GPU"
    terminalreporter.write_line(f"The XPU tests ran on {device}.")


@pytest.fixture
def fake_xpu(monkeypatch):
    return FakeXpu(monkeypatch, cpu_queue)


@pytest.fixture
def device(request):
    """What `UNDER_TEST` runs on: the GPU, else the CPU device behind a fake `torch.xpu`."""
    if not HAS_GPU:
        request.getfixturevalue("fake_xpu")
