"""Every command understands vLLM's spellings of flags."""

import pytest
import typer
from typer.testing import CliRunner

from hexinfer import HexinferError
from hexinfer.cli import app


def read(line):
    name, *arguments = line.split()
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("command", ["serve m", "generate m a", "chat m", "plan m", "bench m"])
def test_every_command_takes_the_same_spellings(command):
    flags = "--trust-remote-code --max_model_len 4k --max-num-batched-tokens=2K -q w8a8"
    names = ("model", "max_model_len", "max_num_batched_tokens", "quantization")
    found = read(f"{command} {flags}")
    assert [found[name] for name in names] == ["m", 4000, 2048, "w8a8"]


@pytest.mark.parametrize(
    "line",
    [
        "m --served_model_name a b",
        "--port 0 m --served-model-name a b",
        "--enable-auto-tool-choice m --served-model-name=a b",
        "--served-model-name a b --model m",
        "--served-model-name a b --port 0 m",
        "--api-key 8k --served-model-name a b m",
    ],
)
def test_the_model_is_told_from_a_list_wherever_it_stands(line):
    found = read(f"serve {line}")
    assert (found["model"], list(found["served_model_name"])) == ("m", ["a", "b"])


def test_values_and_prompts_are_never_respelled():
    found = read("generate --model my_model --stop --a_b --system 4k --top_k -1 -- --c_d")
    assert (found["model"], found["prompt"], found["system"]) == ("my_model", "--c_d", "4k")
    assert (list(found["stop"]), found["top_k"]) == (["--a_b"], -1)


def test_a_flag_with_no_value_is_refused():
    result = CliRunner().invoke(app, ["plan", "m", "--max_model_len"])
    assert result.exit_code == 2 and "requires an argument" in result.output


def test_a_command_with_no_model_keeps_its_lists_whole():
    assert list(read("route --prefill a --decode b c")["decode"]) == ["http://b", "http://c"]


def test_a_file_gives_flags_as_they_are_typed_and_the_command_line_replaces_them(tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "model: m\nport: 1\napi-key: 0123\nserved_model_name: [a, no]\nmax-model-len: 4k\n"
        "enable-prefix-caching: false\ntrust-remote-code: true\nrevision:\n"
        "override-generation-config: {temperature: 0.5}\n"
        "enable-lora: false\nenable-log-requests: false\n",
        encoding="utf-8-sig",
    )
    found = read(f"serve --config {config} --port 2")
    names = ("model", "port", "max_model_len", "enable_prefix_caching", "revision")
    assert [found[name] for name in names] == ["m", 2, 4000, False, None]
    assert [*found["api_key"], *found["served_model_name"]] == ["0123", "a", "no"]
    assert found["override_generation_config"] == {"temperature": 0.5}
    assert found["disable_log_requests"]
    found = read(f"serve other --config {config} --served-model-name c --enable-prefix-caching")
    assert (found["model"], list(found["served_model_name"])) == ("other", ["c"])
    assert found["enable_prefix_caching"]


def test_a_servers_flag_is_not_taken_for_a_misspelling_elsewhere():
    with pytest.raises(HexinferError, match="--data-parallel-size is only for `hexinfer serve`"):
        read("generate m Hi -dp 2")


def test_all_bad_flags_are_reported_at_once(tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "host: a\nhost: b\nenforce-eager: maybe\napi-key: #1\nenable-prefix-cachng: false\n"
    )
    flags = "--prot 1 --port x --dtype int3 --max-body-bytes big --swap-space 4"
    with pytest.raises(HexinferError) as refusal:
        read(f"serve m --config {config} {flags}")
    causes = [
        "line 2: host",
        "line 3: enforce-eager",
        "line 4: api-key is empty",
        "mean --enable-prefix-caching",
        "mean --port",
        "--port: ",
        "int3",
        "big",
        "swap",
    ]
    _, *faults = str(refusal.value).splitlines()
    assert all(cause in fault for cause, fault in zip(causes, faults, strict=True))
