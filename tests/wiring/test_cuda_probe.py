"""What the CUDA adapter does before it needs a GPU."""

import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from hexinfer.adapters.cuda import CudaAdapter
from hexinfer.adapters.cuda.tuning import choose_tuning
from hexinfer.adapters.reference import ReferenceAdapter
from hexinfer.adapters.shared.triton.tuning import Tuning
from hexinfer.domain.units import GIB
from hexinfer.wiring import plan_model


def fake_triton(version):
    return SimpleNamespace(__version__=version, __spec__=ModuleSpec("triton", None, origin="fake"))


@pytest.fixture
def gpu(monkeypatch):
    properties = SimpleNamespace(name="GPU", total_memory=16 * GIB, major=9, minor=4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (15 * GIB, 16 * GIB))


def plan(model):
    return plan_model(model, adapters=[CudaAdapter(), ReferenceAdapter()])


def test_importing_the_adapter_imports_neither_torch_nor_triton():
    code = "import sys, hexinfer.adapters.cuda; sys.exit(len({'torch', 'triton'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("triton", "cause"),
    [(None, "triton is not installed"), (fake_triton("3.2.0"), "triton 3.2.0 is too old")],
)
def test_a_gpu_without_a_usable_triton_gives_a_note(tiny_model, gpu, monkeypatch, triton, cause):
    monkeypatch.setitem(sys.modules, "triton", triton)
    made = plan(tiny_model)
    assert made.platform.name == "reference"
    assert f"not cuda: a GPU is present, and {cause}; install torch" in made.notes[0]


@pytest.mark.parametrize("hip", [None, "7.0"])
def test_only_nvidia_has_a_capability_and_a_graph_estimate(tiny_model, gpu, monkeypatch, hip):
    monkeypatch.setitem(sys.modules, "triton", fake_triton("3.10.0"))
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(torch.version, "hip", hip)
    made = plan(tiny_model)
    assert made.graphs and made.attention_backend == "triton_attn"
    assert made.device.cuda_capability == (None if hip else (9, 4))
    assert (made.memory.footprint.graphs == 0) == bool(hip)
    assert (type(choose_tuning(made.device.cuda_capability, 65_536, 8)) is Tuning) == bool(hip)
