"""Other people's families, through their entry points."""

import json
import subprocess
import sys

import pytest

from hexinfer import HexinferError
from hexinfer.testing import FamilyContract
from hexinfer.wiring import plan_model
from support.example_family import install_family
from support.planning import LLAMA_1B


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    broken = {"absent": "no_such_module:x", "plain": "json:loads", "llama": "no_such_module:x"}
    install_family(tmp_path / "site", monkeypatch, **broken)


class TestTheExample(FamilyContract):
    model_type = "olmo2"


def with_type(folder, model_type):
    (folder / "config.json").write_text(json.dumps(LLAMA_1B | {"model_type": model_type}))
    return folder


def test_the_plan_command_finds_one_with_no_weights_and_no_torch(tmp_path):
    code = (
        "import sys; from hexinfer.cli import app\n"
        "flags = '--profile h100 -tp 2 --json'.split()\n"
        "app(['plan', sys.argv[1], *flags], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, with_type(tmp_path, "olmo2")])
    assert json.loads(printed)["kv_bytes_per_token"] == 16 * 2 * 4 * 64 * 2


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [("absent", "fails to import with ModuleNotFound"), ("plain", "no Family"), ("other", "olmo2")],
)
def test_a_broken_or_missing_one_is_refused_with_the_cause(tmp_path, model_type, cause):
    with pytest.raises(HexinferError, match=cause):
        plan_model(with_type(tmp_path, model_type))


def test_none_takes_a_built_in_familys_place(tmp_path):
    assert plan_model(with_type(tmp_path, "llama")).model.architecture == "LlamaForCausalLM"


def test_a_reader_that_returns_something_else_is_refused_with_the_cure(tmp_path):
    with pytest.raises(HexinferError, match="Write its `forward`"):
        plan_model(with_type(tmp_path, "llama"), architectures={"LlamaForCausalLM": dict})
