"""Adapters, served as models."""

import contextlib
import json

import openai
import pytest
from typer.testing import CliRunner

from hexinfer import LLM, HexinferError, LoRARequest, SamplingParams
from hexinfer.cli import app
from hexinfer.cli.answering import lora_modules
from hexinfer.engine import AsyncEngine
from support.lora import SMALL, save_adapter
from support.server import hosting, tiny_app

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    """The server, its adapters, and the library's answer for each model."""
    folder = tmp_path_factory.mktemp("adapters")
    adapters = {name: save_adapter(folder / name, tiny_model, seed=ord(name)) for name in "ab"}
    llm = LLM(tiny_model, enable_lora=True, max_loras=1, **SMALL)
    greedy = SamplingParams(temperature=0, max_tokens=8)
    texts = {
        name: llm.chat(HELLO, greedy, lora_request=adapters.get(name))[0].outputs[0].text
        for name in ("tiny", *adapters)
    }
    assert len(set(texts.values())) == 3
    with (
        contextlib.closing(AsyncEngine(llm.engine)) as engine,
        hosting(tiny_app(engine, lora_modules=list(adapters.values()))) as server,
    ):
        yield server, adapters, texts


def test_each_adapter_is_listed_under_its_base(served):
    server, adapters, _ = served
    with server.client() as client:
        listed = [(each.id, each.parent) for each in client.models.list()]
        assert listed == [("tiny", None), ("a", "tiny"), ("b", "tiny")]
        assert client.models.retrieve("b").root == str(adapters["b"].lora_path)
        with pytest.raises(openai.NotFoundError, match="Use tiny, a, b"):
            client.chat.completions.create(model="c", messages=HELLO)


@pytest.mark.parametrize("model", ["a", "tiny", "b"])
def test_every_api_answers_as_the_model_that_it_names(served, model):
    server, _, texts = served
    asked = {"model": model, "temperature": 0}
    with server.client() as client:
        chat = client.chat.completions.create(messages=HELLO, max_tokens=8, **asked)
        prompt = "[user]Hello</s>[assistant]"
        completion = client.completions.create(prompt=prompt, max_tokens=8, **asked)
        response = client.responses.create(input=HELLO, max_output_tokens=8, **asked)
    message = json.loads(
        server.ask("/v1/messages", asked | {"messages": HELLO, "max_tokens": 8})[1]
    )
    assert {chat.model, completion.model, response.model, message["model"]} == {model}
    found = (chat.choices[0].message.content, completion.choices[0].text, response.output_text)
    assert {each.strip() for each in (*found, message["content"][0]["text"])} == {
        texts[model].strip()
    }


def test_a_batch_file_names_adapters_and_goes_on_only_with_the_same(served, tiny_model, tmp_path):
    _, adapters, texts = served
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 8}
    lines = [
        {"custom_id": name, "url": "/v1/chat/completions", "body": body | {"model": name}}
        for name in adapters
    ]
    (tmp_path / "in").write_text("\n".join(json.dumps(x | {"method": "POST"}) for x in lines))
    modules = [f"{name}={each.lora_path}" for name, each in adapters.items()]
    files = ["-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
    command = ["run-batch", str(tiny_model), "--lora-modules", *modules, "--threads=1", *files]
    assert CliRunner().invoke(app, command).exit_code == 0
    for line in map(json.loads, (tmp_path / "out").read_text().split("\n")[:2]):
        [choice] = line["response"]["body"]["choices"]
        assert choice["message"]["content"].strip() == texts[line["custom_id"]].strip()
    command[3] = f"a={adapters['b'].lora_path}"
    resumed = CliRunner().invoke(app, command)
    assert "has the results of the model" in f"{resumed.output}{resumed.exception}"


def test_modules_are_read_as_vllm_reads_them():
    given = ["a = /x=y", '{"name": "b", "path": "o/b", "base_model_name": "m"}']
    assert lora_modules(given) == [LoRARequest("a", 1, "/x=y"), LoRARequest("b", 1, "o/b", "m")]
    for wrong in ("/only/a/path", "a=", '{"name": "b"}'):
        with pytest.raises(HexinferError, match="NAME=PATH"):
            lora_modules([wrong])
    with pytest.raises(HexinferError, match="Two models are named tiny"):
        tiny_app(None, lora_modules=lora_modules(["tiny=/x"]))
