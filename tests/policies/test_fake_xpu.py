"""The XPU adapter on a pretended Intel GPU, where anything CUDA-like raises."""

import types

import pytest
import torch

from hexinfer import EngineOptions, SamplingParams
from hexinfer.adapters.torch_device import TorchDevice
from hexinfer.adapters.xpu import XpuAdapter
from hexinfer.domain.units import GIB
from hexinfer.ports import Kernels
from hexinfer.wiring import build_engine
from support.models import random_prompt

CUDA_CALLS = (
    *("is_available", "current_device", "device_count", "get_device_capability"),
    *("get_device_properties", "mem_get_info", "memory_allocated", "memory_reserved"),
    *("empty_cache", "synchronize", "graph_pool_handle", "graph", "CUDAGraph", "Stream"),
)


def forbidden(*arguments):
    pytest.fail("A CUDA-like call was made on an XPU.")  # no `except Exception` hides this


class DeviceInHostMemory(TorchDevice):
    measure_graphs = forbidden


class FakeXpu(XpuAdapter):
    """The real declaration and probe."""

    def open(self, settings):
        self.settings = settings
        return Kernels(device=DeviceInHostMemory())


@pytest.fixture(autouse=True)
def intel_gpu(monkeypatch, tiny_model):
    for name in CUDA_CALLS:
        monkeypatch.setattr(torch.cuda, name, forbidden)
    properties = types.SimpleNamespace(name="Intel Arc", total_memory=30 * GIB)
    monkeypatch.setattr(torch.xpu, "get_device_capability", forbidden)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "current_device", lambda: 0)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch.xpu, "mem_get_info", lambda: (29 * GIB, 30 * GIB))


def started(model, adapter, **options):
    """The plan of an engine that has answered a request."""
    options = EngineOptions(max_num_seqs=4, max_num_batched_tokens=32, **options)
    with build_engine(model, options, adapters=[adapter]) as engine:
        params = SamplingParams(max_tokens=3, ignore_eos=True)
        engine.add(engine.prepare(random_prompt(20), params))
        deltas = []
        while engine.unfinished:
            deltas += engine.step()
        assert deltas[-1].finish_reason == "length"
        return engine.plan


@pytest.mark.parametrize("switch", ["HEXINFER_XPU_ENABLE_GRAPH", "VLLM_XPU_ENABLE_XPU_GRAPH"])
@pytest.mark.parametrize("kv_dtype", ["fp8_e4m3", "bfloat16"])
def test_it_starts_with_graphs_on_at_no_cost_in_hnd(tiny_model, monkeypatch, switch, kv_dtype):
    monkeypatch.setenv(switch, "1")
    adapter = FakeXpu()
    plan = started(
        tiny_model, adapter, dtype="bfloat16", kv_cache_dtype=kv_dtype, kv_cache_layout="HND"
    )
    assert plan.graphs and adapter.settings.graph_buckets == (4, 2, 1)
    assert plan.memory.footprint.graphs == 0
    assert (plan.kv_cache_dtype, plan.kv_cache_layout) == (kv_dtype, "HND")


def no_sysman():
    raise RuntimeError("The device doesn't support querying the available free memory.")


@pytest.mark.parametrize("query", [no_sysman, lambda: (0, 30 * GIB)], ids=["raises", "zero"])
def test_it_starts_with_a_warning_if_free_memory_is_unknown(tiny_model, monkeypatch, caplog, query):
    monkeypatch.setattr(torch.xpu, "mem_get_info", query)
    plan = started(tiny_model, FakeXpu())
    assert "The free-memory query on Intel Arc" in caplog.text
    assert plan.memory.requested.value == int(0.92 * 30 * GIB) and not plan.graphs
