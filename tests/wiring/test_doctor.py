import json
import sys

import attrs
import pytest
from typer.testing import CliRunner

from hexinfer import HexinferError
from hexinfer.adapters.reference.ops.gated_linear import ReferenceGatedLinear
from hexinfer.adapters.shared.native import runtime
from hexinfer.adapters.shared.native.adapter import usable_isas
from hexinfer.adapters.shared.native.ops.gated_linear import NativeGatedLinear
from hexinfer.cli import app
from hexinfer.domain import Op, Platform, UnavailableError
from hexinfer.ports import Kernels
from hexinfer.self_check import check_kernels
from hexinfer.wiring import plan_model
from support.adapters import FakeAdapter


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)


def test_it_lists_each_adapter_with_its_isa_or_the_reason(tiny_model):
    result, chosen = doctor(), plan_model(tiny_model).platform.name
    lines = dict(line.split(maxsplit=1) for line in result.stdout.splitlines() if line)
    assert result.exit_code == 0 and lines.pop("--device") == f"auto takes {chosen}."
    processors = ("cpu_arm", "cpu_portable", "cpu_riscv", "cpu_x86")
    assert set(lines) == {*processors, "cuda", "reference", "xpu"}
    assert all("cannot run: " in line or "self-check passed" in line for line in lines.values())
    assert any(usable_isas()[0] in line for line in lines.values())


def test_its_json_is_a_profile(tiny_model, tmp_path):
    (tmp_path / "here.json").write_text(doctor("--json").stdout)
    here, there = (
        plan_model(tiny_model),
        plan_model(tiny_model, profile=str(tmp_path / "here.json")),
    )
    assert there.platform == here.platform and there.kv_tokens == here.kv_tokens
    assert attrs.evolve(there.device, free_memory=0) == attrs.evolve(here.device, free_memory=0)


def test_it_reports_a_wrong_isa_setting_and_goes_on(monkeypatch, tiny_model):
    monkeypatch.setenv("HEXINFER_CPU_ISA", "mmx")
    result = doctor()
    assert result.exit_code == 1 and "self-check passed" in result.stdout
    assert "--device auto is refused: HEXINFER_CPU_ISA" in result.stdout
    assert json.loads(doctor("--json").stdout)["adapter"] == "cpu_portable"
    with pytest.raises(HexinferError, match=r"HEXINFER_CPU_ISA.*not 'mmx'"):
        plan_model(tiny_model)


def test_it_fails_when_the_adapter_that_auto_takes_computes_wrongly(monkeypatch):
    pack = NativeGatedLinear.pack
    monkeypatch.setattr(NativeGatedLinear, "pack", lambda self, gate, up: pack(self, up, gate))
    result = doctor()
    assert result.exit_code == 1 and "self-check FAILED" in result.stdout


def test_a_missing_onednn_is_a_remark_and_no_failure(monkeypatch):
    def missing(threads):
        raise UnavailableError("The oneDNN backend is not installed.")

    monkeypatch.setattr(runtime, "open_session", missing)
    result = doctor()
    assert result.exit_code == 0 and "passed. The oneDNN backend is not installed." in result.stdout


def test_without_the_native_kernels_the_reference_runs_and_says_so(monkeypatch, tiny_model):
    monkeypatch.setitem(sys.modules, "hexinfer.adapters.shared.native._kernels", None)
    plan = plan_model(tiny_model)
    assert plan.platform.name == "reference"
    assert "the native kernels are not built" in plan.notes[0]
    assert "--device auto takes reference." in doctor().stdout


def test_the_self_check_names_what_is_wrong():
    class DropsInt8(ReferenceGatedLinear):
        def pack(self, gate, up):
            return super().pack(gate, attrs.evolve(up, values=up.values * (not up.quantize)))

    platform = Platform(name="wrong", ops=frozenset({Op.GATED_LINEAR}))
    with pytest.raises(HexinferError, match="w8a8 on the native linear backend"):
        check_kernels(FakeAdapter(platform, lambda: Kernels(gated_linear=DropsInt8("cpu"))))
