"""Prompts on standard input, as editors save them."""

import json

import pytest
from typer.testing import CliRunner

from hexinfer import RequestError
from hexinfer.cli import app

FLAGS = "--max-tokens 6 --temperature 0 --device cpu --kv-cache-memory-bytes 1MiB"


def run(command, model, encoding):
    name, *arguments = command.split()
    return CliRunner().invoke(
        app,
        [name, str(model), *arguments, *FLAGS.split()],
        input="café\n".encode(encoding),
        catch_exceptions=False,
    )


def test_a_byte_order_mark_is_no_part_of_a_prompt(tiny_model):
    plain, marked = (run("generate - --json", tiny_model, e).stdout for e in ("utf-8", "utf-8-sig"))
    assert json.loads(marked.splitlines()[-1]) == json.loads(plain.splitlines()[-1])


def test_a_byte_order_mark_is_no_part_of_a_chat(tiny_model):
    assert "[prompt: 24 tokens" in run("chat", tiny_model, "utf-8-sig").output


@pytest.mark.parametrize("command", ["generate -", "chat"])
@pytest.mark.parametrize(("encoding", "byte"), [("cp1252", "0xe9"), ("utf-16", "0xff")])
def test_another_encoding_is_refused_as_not_utf_8(tiny_model, command, encoding, byte):
    with pytest.raises(RequestError, match=f"not UTF-8: it has the byte {byte}"):
        run(command, tiny_model, encoding)
