"""The XPU adapter on a pretended Intel GPU, where anything CUDA-like fails the test."""

import attrs
import pytest

from hexinfer import EngineOptions, SamplingParams
from hexinfer.adapters.reference.attention import ReferenceAttention
from hexinfer.adapters.reference.runtime import reference_kernels
from hexinfer.adapters.shared.torch_device import TorchDevice
from hexinfer.adapters.xpu import XpuAdapter, facts
from hexinfer.domain.units import GIB
from hexinfer.wiring import build_engine
from support.fake_xpu import FakeXpu
from support.models import random_prompt


class DeviceInHostMemory(TorchDevice):
    def measure_graphs(self, commands):
        pytest.fail("Graphs were measured on an XPU.")  # no `except Exception` hides this


class WithoutKernels:
    """The real declaration and probe. tests/adapters/xpu runs the kernels."""

    ports_version, platform, probe = 1, XpuAdapter.platform, XpuAdapter().probe

    def open(self, settings):
        self.settings = settings
        attention = {backend.name: ReferenceAttention() for backend in self.platform.backends}
        return attrs.evolve(reference_kernels(DeviceInHostMemory()), attention=attention)


@pytest.fixture(autouse=True)
def intel_gpu(monkeypatch, tiny_model):
    monkeypatch.setattr(facts, "require_triton", lambda: None)
    return FakeXpu(monkeypatch)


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
    adapter = WithoutKernels()
    plan = started(
        tiny_model, adapter, dtype="bfloat16", kv_cache_dtype=kv_dtype, kv_cache_layout="HND"
    )
    assert plan.graphs and adapter.settings.graph_buckets == (4, 2, 1)
    assert plan.memory.footprint.graphs == 0
    assert (plan.kv_cache_dtype, plan.kv_cache_layout) == (kv_dtype, "HND")


def no_sysman(device):
    raise RuntimeError("The device doesn't support querying the available free memory.")


@pytest.mark.parametrize("query", [no_sysman, lambda device: (0, 30 * GIB)], ids=["raises", "zero"])
def test_it_starts_with_a_warning_if_free_memory_is_unknown(tiny_model, intel_gpu, caplog, query):
    intel_gpu.answer(mem_get_info=query)
    plan = started(tiny_model, WithoutKernels())
    assert "The free-memory query on Intel Arc" in caplog.text
    assert plan.memory.requested.value == int(0.92 * 30 * GIB) and not plan.graphs
