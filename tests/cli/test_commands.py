"""`generate`, `chat` and `bench`, as a user runs them."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from hexinfer import LLM, SamplingParams, __version__
from hexinfer.cli import app
from hexinfer.cli.measure import prefill_multiply_adds
from hexinfer.domain.planning.decode_speed import decode_bytes
from hexinfer.wiring import plan_model
from support.models import SMOLLM_135M

HEXINFER = [sys.executable, "-m", "hexinfer"]


def run(*arguments, stdin="", **variables):
    command = [*HEXINFER, *map(str, arguments)]
    return subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | variables,
    )


def test_generate_answers_a_question_and_then_gives_its_speed():
    done = run(
        "generate",
        SMOLLM_135M,
        "What is the capital of France?",
        "--chat",
        "--quantization",
        "w8a8",
        "--max-tokens",
        12,
    )
    assert done.stdout.startswith("The capital of France is Paris.")
    assert "answer:" in done.stderr
    assert done.returncode == 0


def test_generate_prints_json_that_equals_the_librarys_answer(tiny_model):
    flags = "--json --max-tokens 6 --temperature 0 --kv-cache-memory-bytes 1MiB"
    printed = json.loads(run("generate", tiny_model, "-", *flags.split(), stdin="héllo").stdout)
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
    answer = LLM(tiny_model).generate("héllo", params)[0].outputs[0]
    assert printed == {
        "text": answer.text,
        "token_ids": answer.token_ids,
        "logprobs": [next(iter(step.values())).logprob for step in answer.logprobs],
        "finish_reason": answer.finish_reason,
    }


def test_a_temperature_replaces_a_suggestion_that_is_refused(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"num_beams": 4}')
    command = ["generate", str(model), "a", "--max-tokens", "1"]
    assert "--temperature" in str(CliRunner().invoke(app, command).exception)
    assert CliRunner().invoke(app, [*command, "--temperature", "0"]).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a", "--temperature", "nan"], "temperature"),
        (["a", "--dtype", "int4"], "dtype"),
        ([""], "empty"),
    ],
)
def test_a_refusal_is_one_line_and_exits_with_2(tiny_model, arguments, cause):
    done = run("generate", tiny_model, *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_chat_remembers_the_conversation_and_outlives_a_bad_turn():
    turns = ["My name is Ingrid.", "word " * 600, "What is my name?", "/clear", "What is my name?"]
    done = run(
        "chat",
        SMOLLM_135M,
        "--quantization",
        "w8a8",
        "--max-tokens",
        14,
        "--max-model-len",
        256,
        stdin="\n".join(turns),
    )
    _, remembered, forgotten = done.stdout.strip().split("\n")
    assert "Ingrid" in remembered
    assert "Ingrid" not in forgotten
    assert "max_model_len" in done.stderr


def test_ctrl_c_stops_an_answer_with_no_traceback():
    command = [*HEXINFER, "generate", SMOLLM_135M, "1, 2, 3,", "--max-tokens", "8000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        text, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert len(text) < 1000
    assert b"Traceback" not in errors


def test_bench_reports_each_rate_beside_the_machines_limits(tiny_model):
    flags = "--json --prompt-tokens 32 --new-tokens 4 --repeats 1 --quantization w8a8"
    report = json.loads(run("bench", tiny_model, *flags.split()).stdout)
    assert min(report[name] for name in ("prefill", "decode", "batch_decode")) > 0
    assert set(report["limits"]) == {"read_bytes", "multiply_adds", "prefill", "decode"}


def test_benchs_limits_count_only_the_experts_that_a_token_chooses(tmp_path):
    shape = {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    shape |= {"intermediate_size": 96, "num_local_experts": 8, "num_experts_per_tok": 2}
    shape |= {"model_type": "mixtral", "num_hidden_layers": 1, "vocab_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    plan, weights = plan_model(tmp_path), 4 * 64 * 64 + 2 * 3 * 64 * 96
    assert (prefill_multiply_adds(plan), decode_bytes(plan)) == (weights, 4 * (weights + 32 * 64))


def test_text_that_the_output_cannot_encode_is_escaped(tiny_model):
    flags = ["a", "--max-tokens", 40, "--temperature", 0, "--kv-cache-memory-bytes", "1MiB"]
    done = run("generate", tiny_model, *flags, PYTHONIOENCODING="ascii")
    params = SamplingParams(temperature=0, max_tokens=40)
    text = LLM(tiny_model).generate("a", params)[0].outputs[0].text
    assert done.returncode == 0 and not text.isascii()
    assert (
        done.stdout.splitlines()
        == f"{text}\n".encode("ascii", "backslashreplace").decode().splitlines()
    )


def test_the_version_is_printed():
    done = run("--version")
    assert (done.returncode, done.stdout) == (0, f"hexinfer {__version__}\n")


def test_help_lists_the_engines_options_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "hexinfer", "generate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "block-size" in done.stdout
    assert not imported & {"torch", "transformers", "fastapi", "huggingface_hub"}
