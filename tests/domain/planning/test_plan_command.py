import json
import re
import subprocess
import sys

import attrs
import pytest
from typer.testing import CliRunner

from hexinfer import LLM, EngineOptions, HexinferError
from hexinfer.cli import app
from hexinfer.wiring import plan_model
from support.planning import LLAMA_1B, LLAMA_8B, PROFILES


@pytest.fixture
def config_only(tmp_path):
    def save(config=LLAMA_1B):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return save


def plan(*arguments):
    runner = CliRunner(env={"COLUMNS": "80"})
    return runner.invoke(app, ["plan", *arguments], catch_exceptions=False).stdout


def test_the_built_in_profiles_are_those_that_are_documented():
    assert set(PROFILES) == {
        *("t4", "a100", "rtx3090", "l4", "h100", "h200"),
        *("mi300x", "arc-b580", "max-1550", "raspberry-pi-5", "graviton3", "spacemit-k1"),
    }


def test_json_has_every_promised_field(config_only):
    flags = ("--kv-cache-dtype", "fp8", "--max-model-len", "8192", "--json")
    found = json.loads(plan(config_only(LLAMA_8B), "--profile", "H100", *flags))
    expected = {
        "kv_cache_dtype": "fp8_e4m3",
        "kv_cache_layout": "NHD",
        "block_size": 16,
        "max_model_len": 8192,
        "kv_bytes_per_token": 65_536,
        "kv_tokens": found["memory"]["kv_cache"] // 65_536,
        "full_sequences": found["kv_tokens"] // 8192,
        "notes": [],
    }
    assert {name: found[name] for name in expected} == expected
    assert found["attention_backend"] in [backend.name for backend in PROFILES["h100"][0].backends]
    terms = {"requested", "weights", "activations", "overhead", "graphs", "kv_cache"}
    assert terms <= set(found["memory"])


@pytest.mark.parametrize("profile", PROFILES)
def test_the_text_shows_each_decision_a_bar_and_the_capacity_in_80_columns(config_only, profile):
    model = config_only()
    text, made = plan(model, "--profile", profile), plan_model(model, profile=profile)
    assert max(map(len, text.splitlines())) <= 80 and "…" not in text
    for name, decision in made.decisions.items():
        first_words = decision.value.split()[0], decision.reason.split()[0]
        assert re.search(r"^{} +{}.* {}".format(name, *map(re.escape, first_words)), text, re.M)
    [bar] = re.findall(r"^\[W+A+O+G*K+\.*\]$", text, re.M)
    share = made.memory.kv_cache / made.memory.total
    assert len(bar) == 80 and bar.count("K") == pytest.approx(78 * share, abs=4)
    assert f"{made.kv_tokens:,} tokens: {made.full_sequences} full-length sequence" in text
    assert all(note in " ".join(text.split()) for note in made.notes)


def test_planning_for_a_profile_imports_no_torch_and_a_refusal_exits_with_2(config_only):
    def run(*flags):
        command = [sys.executable, "-X", "importtime", "-m", "hexinfer", "plan", config_only()]
        return subprocess.run([*command, *flags], capture_output=True, text=True)

    done, refused = run("--profile", "h100"), run("--profile", "a100", "--kv-cache-dtype", "fp8")
    imported = set(re.findall(r"\| +(\S+)$", done.stderr, re.M))
    assert done.returncode == 0 and "hexinfer.domain" in imported
    assert not imported & {"torch", "triton", "tokenizers", "huggingface_hub", "fastapi"}
    assert (refused.returncode, refused.stdout) == (2, "") and "Traceback" not in refused.stderr
    assert refused.stderr.endswith("Run with --kv-cache-dtype bfloat16.\n")


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ("{", "is not a profile"),
        ("[]", "must be a JSON object"),
        ('{"version": 2}', "newer hexinfer"),
        ('{"version": 1, "adapter": "cuda", "device": {"name": "x"}}', "has no total_memory"),
        ('{"version": 1, "adapter": "a", "device": {"name": "x", "total_memory": 1}}', "installed"),
    ],
)
def test_a_bad_profile_file_is_refused(config_only, tmp_path, contents, words):
    (tmp_path / "profile.json").write_text(contents)
    with pytest.raises(HexinferError, match=words):
        plan_model(config_only(), profile=str(tmp_path / "profile.json"))


@pytest.mark.parametrize("name", ["h1000", "x" * 5000], ids=["unknown", "too_long_for_a_path"])
def test_an_unknown_profile_is_refused_with_the_known_ones(config_only, name):
    with pytest.raises(HexinferError, match="h100, h200"):
        plan_model(config_only(), profile=name)


def test_the_engine_starts_from_the_same_plan(tiny_model):
    options = {"kv_cache_dtype": "fp8", "max_num_seqs": 3, "block_size": 8}
    planned = plan_model(tiny_model, EngineOptions(**options))
    with LLM(tiny_model, **options) as llm:
        # All that may differ is what was free a moment later, and the weights, now measured.
        assert attrs.evolve(llm.plan, device=planned.device, memory=planned.memory) == planned
        assert llm.plan.kv_tokens == planned.kv_tokens
