"""Routing, graphs and a missing extension, on the CPU device behind a fake `torch.xpu`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hexinfer import EngineOptions, HexinferError, SamplingParams
from hexinfer.adapters import xpu
from hexinfer.adapters.xpu import extension
from hexinfer.domain import AttentionSpec
from hexinfer.wiring import build_engine, open_runtime, plan_model
from support.fake_xpu import instance
from support.models import random_prompt
from support.sycl import HAS_GPU, ON_CPU, UNDER_TEST, AttentionOnly, cpu_queue
from support.triton_ops import Workload

FOLDER = Path(xpu.__file__).parent
BUILT = json.loads((FOLDER / "_sycl_build.json").read_text())
HOST = AttentionOnly(ON_CPU)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def answer(model, adapter, prompts=3, **options):
    """The plan, and the log-probabilities of a few greedy tokens."""
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 32}
    options = EngineOptions(**{"dtype": "float16"} | limits | options)
    with build_engine(model, options, adapters=[adapter]) as engine:
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
        for index in range(prompts):
            engine.add(engine.prepare(random_prompt(14 - 5 * index), params))
        deltas = []
        while engine.unfinished:
            deltas += engine.step()
        steps = [step for delta in deltas for step in delta.logprobs]
        assert len(steps) == 4 * prompts
        return engine.plan, [each.logprob for step in steps for each in step.values()]


@pytest.mark.parametrize(
    ("options", "backend", "lacks"),
    [
        ({}, "flash_attn", None),
        ({"kv_cache_dtype": "fp8", "kv_cache_layout": "HND"}, "flash_attn", None),
        ({"kv_cache_dtype": "fp8", "attention_backend": "TRITON_ATTN"}, "triton_attn", None),
        ({"kv_cache_dtype": "bfloat16", "dtype": "float32"}, "triton_attn", "float32"),
    ],
)
def test_it_routes_with_no_capability_gate_and_no_forced_layout(
    fake_xpu, tiny_model, options, backend, lacks
):
    chosen = EngineOptions(**{"dtype": "bfloat16"} | options)
    plan = plan_model(tiny_model, chosen, adapters=[ON_CPU])
    assert plan.attention_backend == backend and not plan.graphs
    assert plan.kv_cache_layout == options.get("kv_cache_layout", "NHD")
    assert plan.notes == ((f"Using triton_attn: flash_attn lacks {lacks}.",) if lacks else ())


def test_triton_runs_every_other_op_beside_the_sycl_kernels(device, tiny_model):
    plan, found = answer(tiny_model, UNDER_TEST, prompts=1)
    _, expected = answer(tiny_model, AttentionOnly(), prompts=1, attention_backend="reference")
    assert plan.attention_backend == "flash_attn" and found == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("switch", ["HEXINFER_XPU_ENABLE_GRAPH", "VLLM_XPU_ENABLE_XPU_GRAPH"])
def test_graphs_replay_what_eager_computes_and_are_charged_nothing(
    request, device, tiny_model, monkeypatch, switch
):
    adapter = UNDER_TEST if HAS_GPU else HOST
    _, eager = answer(tiny_model, adapter)
    monkeypatch.setenv(switch, "1")
    plan, replayed = answer(tiny_model, adapter)
    assert plan.graphs and plan.memory.footprint.graphs == 0
    assert replayed == pytest.approx(eager, abs=0.01)
    assert HAS_GPU or request.getfixturevalue("fake_xpu").replays > 0


def test_no_graph_is_captured_by_default(fake_xpu, tiny_model):
    answer(tiny_model, HOST)
    assert fake_xpu.graphs == 0


def test_graphs_that_replay_wrongly_are_dropped_at_start(fake_xpu, tiny_model, monkeypatch):
    _, eager = answer(tiny_model, HOST)
    monkeypatch.setenv("HEXINFER_XPU_ENABLE_GRAPH", "1")
    monkeypatch.setattr(cpu_queue("default"), "replay", lambda graph: None)
    plan, found = answer(tiny_model, HOST)
    assert not plan.graphs and "Graphs are off" in plan.notes[0] and found == eager


def test_graphs_that_torch_or_the_driver_lacks_are_refused(fake_xpu, tiny_model, monkeypatch):
    def unsupported(**arguments):
        raise RuntimeError("ext_oneapi_graph is not supported")

    monkeypatch.setenv("HEXINFER_XPU_ENABLE_GRAPH", "1")
    fake_xpu.answer(graph=unsupported)
    with pytest.raises(HexinferError, match=r"is not supported.* --enforce-eager"):
        answer(tiny_model, HOST)
    fake_xpu.members["XPUGraph"] = None
    with pytest.raises(HexinferError, match=r"need torch 2\.11.* --enforce-eager"):
        answer(tiny_model, HOST)


@pytest.mark.parametrize(
    ("record", "torch_built_by", "words"),
    [
        (None, None, "are not built"),
        ("{", None, "cannot be matched"),
        (BUILT | {"version": 2}, None, "another version of hexinfer"),
        (BUILT | {"libsycl": 7}, None, f"libsycl 7, while torch uses libsycl {BUILT['libsycl']}"),
        (BUILT, "20240201", "newer than torch's runtime; reinstall hexinfer with icpx 2024.2"),
    ],
)
def test_an_extension_that_does_not_match_is_never_loaded_and_triton_serves(
    fake_xpu, tiny_model, tmp_path, monkeypatch, record, torch_built_by, words
):
    cpu_queue("default")  # loads a SYCL runtime, as an XPU build of torch would
    path = tmp_path / "record.json"
    if record:
        path.write_text(record if isinstance(record, str) else json.dumps(record))
    monkeypatch.setattr(extension, "_RECORD", path)
    monkeypatch.setattr(extension, "_load", lambda: pytest.fail("It loaded the extension."))
    monkeypatch.setattr(torch.version, "xpu", torch_built_by)
    options = EngineOptions(dtype="bfloat16", kv_cache_dtype="fp8")
    plan = plan_model(tiny_model, options, adapters=[ON_CPU])
    [note] = plan.notes
    assert plan.attention_backend == "triton_attn" and words in note

    runtime = open_runtime(ON_CPU)
    workload = Workload(runtime, AttentionSpec(2, 1, 16), [(1, 1)], torch.float16, "float16")
    workload.backend = runtime.attention["flash_attn"]
    with pytest.raises(HexinferError, match=re.escape(words)):
        workload.bind_attend()


def test_the_fallback_answers_from_an_fp8_cache(device, tiny_model, monkeypatch, caplog):
    options = {"prompts": 1, "kv_cache_dtype": "fp8"}
    monkeypatch.setitem(sys.modules, "hexinfer.adapters.xpu._sycl", None)
    plan, found = answer(tiny_model, AttentionOnly(), **options)
    assert plan.attention_backend == "triton_attn" and "which do not load" in caplog.text
    assert torch.tensor(found).isfinite().all()


def test_importing_the_adapter_loads_neither_torch_nor_sycl():
    code = "import hexinfer.adapters.xpu; print(open('/proc/self/maps').read())"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "python" in loaded and "libsycl" not in loaded and "libtorch" not in loaded


def test_every_use_of_torch_xpu_has_a_fake_with_the_real_signature(fake_xpu):
    source = "".join(path.read_text() for path in FOLDER.parent.rglob("*.py"))
    used = set(re.findall(r"torch\.xpu\.(\w+)", source))
    assert used - {"Event"} == set(fake_xpu.members)  # Event is only an annotation


def test_the_fakes_refuse_what_torch_would(fake_xpu):
    with pytest.raises(TypeError):
        fake_xpu.members["graph"](None, capture_error_mode="relaxed")
    with pytest.raises(AssertionError, match="has no major"):
        instance(None, "_XpuDeviceProperties", major=8)


def test_nothing_that_the_adapter_imports_names_cuda():
    code = (
        "import sys, hexinfer.adapters.shared.triton.runtime\n"
        "from hexinfer.adapters.xpu import attention, device\n"
        "for name, module in list(sys.modules.items()):\n"
        "    if name.startswith('hexinfer.'): print(module.__file__)"
    )
    files = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert any("shared/triton/ops" in file for file in files)
    for file in files:
        assert not re.search(r"\.cuda\b|import cuda\b", Path(file).read_text()), file
