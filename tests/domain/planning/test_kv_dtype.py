import attrs
import pytest
import torch

from hexinfer.adapters import cpu_portable, cpu_x86, cuda
from hexinfer.domain import (
    REFERENCE_BACKEND,
    DeviceFacts,
    EngineOptions,
    HexinferError,
    KVDType,
    Platform,
    kv_dtype_refusal,
)
from hexinfer.domain.units import GIB
from hexinfer.wiring import build_engine
from support.adapters import FakeAdapter
from support.planning import LLAMA_1B, PROFILES, model_spec, plan_on, refusal, suggestions

FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2")
HOST = DeviceFacts(name="A CPU", total_memory=32 * GIB)
FP8_SCHEME = {
    "quant_method": "compressed-tensors",
    "kv_cache_scheme": {"type": "float", "num_bits": 8, "strategy": "tensor"},
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_auto_is_the_models_dtype(dtype):
    assert plan_on("h100", model_spec(dtype=dtype)).kv_cache_dtype == dtype
    assert plan_on("h100", dtype=dtype).kv_cache_dtype == dtype


def test_auto_is_fp8_when_the_checkpoint_declares_a_kv_scheme():
    calibrated = model_spec(quantization_config=FP8_SCHEME)
    assert plan_on("h100", calibrated).kv_cache_dtype == "fp8_e4m3"
    assert suggestions(refusal("a100", calibrated)) == [{"kv_cache_dtype": "bfloat16"}]
    assert plan_on("a100", calibrated, kv_cache_dtype="bfloat16").kv_cache_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("name", "dtype", "bytes_per_head"),
    [
        ("float32", "float32", 256),
        ("float16", "float16", 128),
        ("BFloat16", "bfloat16", 128),
        ("fp8", "fp8_e4m3", 64),
        ("fp8_e5m2", "fp8_e5m2", 64),
        ("int8_per_token_head", "int8_per_token_head", 68),
    ],
)
def test_each_value_names_a_format_of_known_size(name, dtype, bytes_per_head):
    plan = plan_on("h100", kv_cache_dtype=name)
    assert (plan.kv_cache_dtype, plan.kv_bytes_per_token) == (dtype, 16 * 2 * 8 * bytes_per_head)


def test_an_unknown_value_is_refused_with_the_known_ones():
    with pytest.raises(HexinferError, match=r"fp8_e5m2.*turboquant_k8v4.*not 'fp4'"):
        EngineOptions(kv_cache_dtype="fp4")


@pytest.mark.parametrize(
    ("profile", "dtype", "has", "needs", "instead"),
    [
        ("t4", "bfloat16", "7.5", "8.0", "float16"),
        *(("t4", dtype, "7.5", "8.9", "float16") for dtype in FP8),
        *(("a100", dtype, "8.0", "8.9", "bfloat16") for dtype in FP8),
        *(("rtx3090", dtype, "8.6", "8.9", "bfloat16") for dtype in FP8),
        ("a100", "turboquant_k8v4", "8.0", "8.9", "bfloat16"),
    ],
)
def test_an_old_nvidia_gpu_is_refused_with_both_capabilities_and_a_flag_that_works(
    profile, dtype, has, needs, instead
):
    message = refusal(profile, kv_cache_dtype=dtype)
    assert f"capability {needs}, and {PROFILES[profile][1].name} has {has}" in message
    assert suggestions(message) == [{"kv_cache_dtype": instead}]
    assert plan_on(profile, kv_cache_dtype=instead).kv_cache_dtype == instead


@pytest.mark.parametrize(
    ("capability", "bfloat16", "fp8"),
    [((7, 9), False, False), ((8, 0), True, False), ((8, 8), True, False), ((8, 9), True, True)],
)
def test_the_thresholds_are_8_0_and_8_9(capability, bfloat16, fp8):
    device = attrs.evolve(HOST, cuda_capability=capability)
    assert (kv_dtype_refusal(KVDType.BFLOAT16, device) is None) == bfloat16
    assert (kv_dtype_refusal(KVDType.FP8_E5M2, device) is None) == fp8
    assert kv_dtype_refusal(KVDType.INT8_PER_TOKEN_HEAD, device) is None


@pytest.mark.parametrize(
    "target",
    [
        *("l4", "h100", "h200", "mi300x", "arc-b580", "max-1550", "spacemit-k1"),
        *((module.hexinfer_adapter().platform, HOST) for module in (cpu_x86, cpu_portable)),
        (Platform(name="plugin"), HOST),
    ],
)
def test_every_other_device_takes_bfloat16_and_fp8(target):
    for dtype in ("bfloat16", "fp8_e4m3", "fp8_e5m2"):
        assert plan_on(target, kv_cache_dtype=dtype).kv_cache_dtype == dtype


def test_a_plugin_is_held_to_what_its_backends_declare():
    backend = attrs.evolve(REFERENCE_BACKEND, name="tiny", kv_dtypes=(KVDType.FLOAT16,))
    target = (Platform(name="plugin", backends=(backend,)), HOST)
    message = refusal(target, kv_cache_dtype="fp8")
    assert "tiny lacks a KV cache in fp8_e4m3" in message and "capability" not in message
    assert plan_on(target, **suggestions(message)[0]).kv_cache_dtype == "float16"


@pytest.mark.parametrize(("hip", "capability"), [("6.2", None), (None, (7, 5))])
def test_a_rocm_build_of_torch_is_not_judged_by_its_capability(monkeypatch, hip, capability):
    class Properties:
        name, total_memory, major, minor = "A GPU", 16 * GIB, 7, 5

    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: Properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (15 * GIB, 16 * GIB))
    monkeypatch.setattr(cuda.facts, "require_triton", lambda: None)
    facts = cuda.facts.probe_gpu()
    assert (facts.cuda_capability, facts.measures_graph_memory) == (capability, hip is None)


def test_a_bfloat16_checkpoint_becomes_float16_on_a_t4_with_a_note():
    plan = plan_on("t4")
    assert (plan.dtype, plan.kv_cache_dtype) == ("float16", "float16")
    assert any("runs in float16" in note for note in plan.notes)
    assert suggestions(refusal("t4", dtype="bfloat16")) == [{"dtype": "float16"}]


def test_a_refusal_comes_before_anything_but_the_config_is_read():
    class OnlyAConfig:
        def config(self):
            return LLAMA_1B

        def checkpoint(self):
            pytest.fail("It read more than the config.")

        generation_config = tokenizer = checkpoint

    platform, facts = PROFILES["a100"]
    adapter = FakeAdapter(platform, OnlyAConfig().checkpoint, facts)
    with pytest.raises(HexinferError, match="capability 8"):
        build_engine(OnlyAConfig(), EngineOptions(kv_cache_dtype="fp8"), adapters=[adapter])
