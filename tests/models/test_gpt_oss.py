"""What FamilyContract leaves out for gpt-oss: its published form, and other people's adapters."""

import json

import attrs
import pytest
import torch

from hexinfer import EngineOptions, HexinferError
from hexinfer.adapters.reference.attention import ReferenceAttention
from hexinfer.domain import REFERENCE_BACKEND, Platform
from hexinfer.ports import Kernels
from hexinfer.wiring import build_engine, plan_model
from support.adapters import FakeAdapter
from support.families import contract
from support.models import random_prompt
from support.mxfp4 import QUANTIZATION, save_in_mxfp4

PROMPT = random_prompt(50)["prompt_token_ids"]
SMALL = {"max_model_len": 64, "max_num_seqs": 2, "dtype": "float32", "threads": 1}


class KnowsNoSinks(ReferenceAttention):
    def attend(self, queries, spec, batch, cache, out):
        return super().attend(queries, spec, batch, cache, out)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A float model, with its log-probabilities, and the folder of the same weights in MXFP4."""
    folder = tmp_path_factory.mktemp("gpt_oss")
    model = contract("gpt_oss").tiny_model(folder)
    return model, save_in_mxfp4(model, folder), model.logprobs(PROMPT)


def logprobs(model, adapters=None, **options):
    with build_engine(model, EngineOptions(**SMALL | options), adapters=adapters) as engine:
        return engine.logits(PROMPT).log_softmax(-1)


def test_mxfp4_gives_what_transformers_decodes_it_to(tiny, caplog):
    _, folder, expected = tiny
    torch.testing.assert_close(logprobs(folder, device="reference"), expected, atol=1e-3, rtol=0)
    assert "does not use" not in caplog.text
    # The CPU kernels round the experts' inputs to int8.
    assert (logprobs(folder, device="cpu") - expected).abs().median() < 0.02 * expected.std()


def test_mxfp4_stays_packed_beside_bfloat16(tiny):
    plan = plan_model(tiny[1], EngineOptions(device="cpu"))
    packed = [layer.name for layer in plan.model.linears if plan.quantization.scheme(layer.name)]
    assert plan.dtype == "bfloat16"
    assert len(packed) == 2 * 6 * 3
    assert all(".experts." in name for name in packed)


def test_mxfp4_is_refused_for_another_family(tmp_path):
    config = contract("mixtral").tiny_model(tmp_path).config()
    config = config | {"quantization_config": QUANTIZATION}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(HexinferError, match="only for gpt-oss"):
        plan_model(tmp_path, EngineOptions(device="cpu"))


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"quantization": "fp8"}, 0.1),
        ({"quantization": "w4a8"}, 0.3),
        ({"kv_cache_dtype": "int8_per_token_head"}, 0.02),
    ],
    ids=str,
)
def test_other_formats_stay_near_the_floats(tiny, options, share):
    model, _, expected = tiny
    errors = (logprobs(model, device="cpu", **options) - expected).abs()
    assert 0 < errors.median() < share * expected.std()


def test_an_adapter_with_no_sinks_and_plain_experts_is_handed_neither(tiny):
    model, _, expected = tiny
    backends = (attrs.evolve(REFERENCE_BACKEND, name="old", sinks=False), REFERENCE_BACKEND)
    platform = Platform(name="old", backends=backends, experts=True, host_memory=True)
    adapter = FakeAdapter(platform, lambda: Kernels(attention={"old": object()}, experts=object()))
    torch.testing.assert_close(logprobs(model, [adapter]), expected, atol=1e-3, rtol=0)


def test_a_backend_that_copied_the_declaration_of_sinks_is_refused(tiny):
    backends = (attrs.evolve(REFERENCE_BACKEND, name="old"),)
    platform = Platform(name="old", backends=backends, host_memory=True)
    adapter = FakeAdapter(platform, lambda: Kernels(attention={"old": KnowsNoSinks()}))
    with pytest.raises(HexinferError, match="Declare sinks=False"):
        logprobs(tiny[0], [adapter])
