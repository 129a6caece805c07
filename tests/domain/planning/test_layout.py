import attrs
import pytest

from hexinfer import LLM, SamplingParams
from hexinfer.adapters.shared.torch_device import TorchDevice
from hexinfer.domain import REFERENCE_BACKEND, HexinferError, Layout, choose_layout
from hexinfer.ports import allocate_planes
from support.models import random_prompt
from support.planning import PROFILES, plan_on, suggestions

NHD_ONLY = attrs.evolve(REFERENCE_BACKEND, name="rows", layouts=(Layout.NHD,))
OURS, VLLMS = "HEXINFER_KV_CACHE_LAYOUT", "VLLM_KV_CACHE_LAYOUT"


@pytest.mark.parametrize(("layout", "strides"), [("NHD", (512, 64, 1)), ("HND", (64, 1024, 1))])
def test_a_block_is_token_major_or_head_major(layout, strides):
    spec = plan_on("h100").cache_specs[0]
    key = allocate_planes(TorchDevice(), spec, Layout(layout), blocks=2, block_size=16)["key"]
    assert (key.shape, key.stride()[1:]) == ((2, 16, 8, 64), strides)


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("layout", Layout)
def test_no_platform_overrides_the_user(profile, layout):
    assert plan_on(profile, kv_cache_layout=layout.lower()).kv_cache_layout is layout
    assert plan_on(profile, environment={VLLMS: layout}).kv_cache_layout is layout


@pytest.mark.parametrize(
    ("argument", "environment", "source"),
    [
        ("hnd", {OURS: "NHD", VLLMS: "NHD"}, "--kv-cache-layout"),
        (None, {OURS: "Hnd", VLLMS: "NHD"}, OURS),
        (None, {OURS: "", VLLMS: "hnd"}, VLLMS),
    ],
)
def test_the_argument_beats_our_variable_which_beats_vllms(argument, environment, source):
    decision = choose_layout(REFERENCE_BACKEND, argument, environment, Layout.NHD)
    assert (decision.value, decision.reason) == (Layout.HND, f"set by {source}")


def test_a_misspelt_variable_is_refused_by_name():
    with pytest.raises(HexinferError, match=f"{VLLMS} must be one of NHD, HND"):
        choose_layout(REFERENCE_BACKEND, None, {VLLMS: "DNH"})


def test_the_connectors_preference_comes_next():
    assert choose_layout(REFERENCE_BACKEND, None, {}, Layout.HND).value is Layout.HND


def test_a_backend_without_the_connectors_layout_keeps_its_own_and_says_so():
    decision = choose_layout(NHD_ONLY, None, {}, Layout.HND)
    assert decision.value is Layout.NHD
    assert "prefers HND, which the rows backend lacks" in decision.reason
    assert decision.reason in decision.warnings[0]


@pytest.mark.parametrize(("argument", "environment"), [("HND", {}), (None, {OURS: "HND"})])
def test_forcing_a_layout_that_the_backend_lacks_is_refused(argument, environment):
    with pytest.raises(HexinferError, match="rows backend has only NHD") as caught:
        choose_layout(NHD_ONLY, argument, environment, Layout.HND)
    [flags] = suggestions(str(caught.value))
    assert choose_layout(NHD_ONLY, flags["kv_cache_layout"], environment).value is Layout.NHD


@pytest.mark.parametrize(
    ("profile", "layout"), [("h100", "NHD"), ("arc-b580", "NHD"), ("spacemit-k1", "HND")]
)
def test_the_backends_own_preference_comes_last(profile, layout):
    assert plan_on(profile).kv_cache_layout == layout


def test_two_engines_with_different_layouts_share_a_process_and_agree(tiny_model, monkeypatch):
    monkeypatch.setenv(VLLMS, "nhd")
    with LLM(tiny_model) as first, LLM(tiny_model, kv_cache_layout="HND") as second:
        assert [llm.plan.kv_cache_layout for llm in (first, second)] == ["NHD", "HND"]
        params = SamplingParams(temperature=0, max_tokens=8, logprobs=1)
        one, other = (llm.generate(random_prompt(40), params)[0].outputs for llm in (first, second))
    assert one == other
