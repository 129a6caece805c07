"""Plugins installed as real distributions, good and bad. A bad one costs a line in `doctor`."""

import json
import os
import sys
import threading

import pytest
from typer.testing import CliRunner

from hexinfer import LLM, EngineOptions, HexinferError, SamplingParams
from hexinfer.cli import app
from hexinfer.wiring import discovery, plan_model

PLUGIN = """
import os, threading
from hexinfer.domain import DeviceFacts, HexinferError, Op, Platform, Profile
from hexinfer.ports import Kernels, hookimpl

FACTS = DeviceFacts(name="Acme One", total_memory=8 << 30)

class Acme:
    ports_version = 1
    platform = Platform(
        name=__name__,
        priority=1000,
        profiles=(Profile(name=__name__ + "-one", adapter=__name__, device=FACTS),),
    )

    def probe(self):
        return FACTS

    def open(self, settings):
        return Kernels()

@hookimpl
def hexinfer_adapter():
    return Acme()
"""
# What each adds to the valid plugin, and the reason that it is then given.
FAULTS = {
    "future": ("Acme.ports_version = 2", "made for version 2 of the ports"),
    "raising": ("raise RuntimeError('no\\nlicence')", "RuntimeError: no licence"),
    "exiting": ("raise SystemExit(3)", "SystemExit: 3"),
    "hookless": ("del hexinfer_adapter", "no @hookimpl named hexinfer_adapter"),
    "incomplete": ("del Acme.open", "lacks platform, probe or open"),
    "empty": ("Acme.platform = Platform(name='empty', backends=())", "needs an attention backend"),
    "bad_probe": ("Acme.probe = lambda self: 1 / 0", "ZeroDivisionError"),
    "no_facts": ("Acme.probe = lambda self: None", "probing gave None"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    names = []

    def write(name, fault="", group=discovery.AUTO_GROUP, entry=None):
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{entry or f'{name} = {name}'}\n")
        (tmp_path / f"{name}.py").write_text(PLUGIN + fault)
        names.append(name)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    yield write
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def patient(monkeypatch):
    """A busy machine must not make a good plugin look slow."""
    monkeypatch.setattr(discovery, "IMPORT_SECONDS", 60)


def adapter_of(model, **options):
    return plan_model(model, EngineOptions(**options)).decisions["adapter"].value


def doctor(*arguments):
    result = CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)
    return result.exit_code, result.stdout


def test_a_valid_plugin_runs_among_bad_ones_and_borrows_the_ops_it_lacks(
    install, patient, tiny_model
):
    install("acme")
    for name, (fault, _) in FAULTS.items():
        install(name, fault)
    with LLM(tiny_model, max_num_seqs=1) as llm:
        [answer] = llm.generate("Hi", SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs
        assert len(answer.token_ids) == 3 and llm.plan.device.name == "Acme One"
        assert llm.plan.decisions["reference_ops"].value == "embed, linear, gated_linear, sample"


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_plugin_is_passed_over_and_choosing_it_gives_one_line(
    install, patient, tiny_model, name
):
    before, (fault, reason) = adapter_of(tiny_model), FAULTS[name]
    install(name, fault)
    assert adapter_of(tiny_model) == before
    with pytest.raises(HexinferError, match=f"The {name} adapter") as caught:
        adapter_of(tiny_model, device=name)
    assert reason in str(caught.value) and "\n" not in str(caught.value)


def test_a_plugins_own_refusal_does_not_stop_auto(install, patient, tiny_model):
    before = adapter_of(tiny_model)
    install("acme", "def refuse(self): raise HexinferError('Set ACME_KEY.')\nAcme.probe = refuse")
    assert adapter_of(tiny_model) == before


def test_a_plugin_that_must_be_named_is_not_imported_until_it_is(install, tiny_model):
    install("acme", group=discovery.NAMED_GROUP)
    assert adapter_of(tiny_model) != "acme" and "acme" not in sys.modules
    assert adapter_of(tiny_model, device="ACME") == "acme"


def test_auto_does_not_wait_for_a_slow_import_and_a_name_does(install, tiny_model, monkeypatch):
    monkeypatch.setattr(discovery, "IMPORT_SECONDS", 0.01)
    monkeypatch.setattr(sys, "gate", threading.Event(), raising=False)
    before = adapter_of(tiny_model)
    install("slow", "import sys; sys.gate.wait(60)")
    assert adapter_of(tiny_model) == before
    threading.Timer(0.2, sys.gate.set).start()
    assert adapter_of(tiny_model, device="slow") == "slow"


def test_a_built_in_profile_imports_no_plugin_and_a_plugins_own_is_found(
    install, patient, tiny_model
):
    install("acme")
    plan_model(tiny_model, profile="h100")
    assert "acme" not in sys.modules
    assert plan_model(tiny_model, profile="acme-one").device.name == "Acme One"


def test_a_plugin_cannot_take_a_built_in_name(install, tiny_model):
    install("usurper", FAULTS["raising"][0], entry="reference = usurper")
    assert adapter_of(tiny_model, device="reference") == "reference"


def test_damaged_metadata_hides_no_other_adapter(install, tiny_model):
    install("damaged", entry="no equals sign")
    assert adapter_of(tiny_model, device="reference") == "reference"


def test_an_op_that_is_declared_and_not_returned_is_refused(install, tiny_model):
    install("acme", "Acme.platform = Platform(name='acme', ops=frozenset({Op.SAMPLE}))")
    with pytest.raises(HexinferError, match="declares sample"):
        LLM(tiny_model, device="acme")


def test_what_a_plugin_prints_stays_out_of_the_plans_json(install, tiny_model):
    install("acme", "print('Welcome to Acme')")
    result = CliRunner().invoke(app, ["plan", str(tiny_model), "--device", "acme", "--json"])
    assert json.loads(result.stdout)["adapter"] == "acme"


def test_doctor_gives_each_plugin_one_line_whatever_it_does(install):
    faults = {name: FAULTS[name] for name in ("future", "raising")} | {
        "crashing": ("os.kill(os.getpid(), 9)", "ended the process with signal 9"),
        "slow": ("threading.Event().wait()", "importing it takes over 1 s"),
    }
    for name, (fault, _) in faults.items():
        install(name, f"print('noise')\n{fault}")
    install("acme", group=discovery.NAMED_GROUP)
    status, output = doctor()
    lines = dict(line.split(maxsplit=1) for line in output.splitlines() if line)
    assert status == 0 and "noise" not in output
    assert lines["acme"] == "Acme One, 8.00 GiB; self-check passed"
    assert lines["reference"].endswith("self-check passed") and "acme" not in lines["--device"]
    for name, (_, reason) in faults.items():
        assert lines[name].startswith("cannot run:") and reason in lines[name]


def test_doctor_gives_up_on_a_probe_that_hangs(install, monkeypatch):
    monkeypatch.setattr(sys.modules["hexinfer.cli.doctor"], "EXAMINE_SECONDS", 0.5)
    install("hanging", "Acme.probe = lambda self: threading.Event().wait()")
    status, output = doctor("--json")
    problems = {each["name"]: each["problem"] for each in json.loads(output)["adapters"]}
    assert status == 0 and problems["hanging"] == "it gave no answer in 0.5 s"
