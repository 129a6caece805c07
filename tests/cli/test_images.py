"""Images in `generate`, `chat` and `run-batch`. `llm.chat` is the oracle."""

import json

import pytest
from typer.testing import CliRunner

from hexinfer import LLM, SamplingParams
from hexinfer.cli import app
from support.vision import VisionModel, data_url, picture

SMALL = ["--device", "cpu", "--threads", "1", "--max-model-len", "256", "--max-num-seqs", "2"]
GREEDY = ["--temperature", "0", "--max-tokens", "12"]
A, B = (picture(40, 30, seed) for seed in range(2))
PARTS = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in (A, B)]
MESSAGES = [{"role": "user", "content": [*PARTS, {"type": "text", "text": "What?"}]}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = VisionModel("idefics3", tmp_path_factory.mktemp("vision")).folder
    A.save(folder / "my a.png")
    B.save(folder / "b.webp", lossless=True)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    with LLM(folder, device="cpu", threads=1, max_model_len=256) as llm:
        return llm.chat(MESSAGES, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0]


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def run(command, *arguments, typed=None):
        words = [command, str(folder), *arguments, *SMALL]
        return CliRunner().invoke(app, words, typed, catch_exceptions=False).stdout

    return run


def test_generate_takes_files_and_urls(run, expected):
    shown = run("generate", "What?", "--image=my a.png", "--image", data_url(B), "--json", *GREEDY)
    assert json.loads(shown)["token_ids"] == list(expected.token_ids)


def test_the_chat_attaches_images_to_the_next_message(run, folder, expected):
    run("chat", *GREEDY, typed="/image 'my a.png'\n/image b.webp\nWhat?\n/save talk.json")
    asked, answer = json.loads((folder / "talk.json").read_text())["messages"]
    assert len(asked["content"]) == 3 and answer["content"] == expected.content


def test_a_batch_may_have_images(run, folder, expected):
    body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 12}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (folder / "in.jsonl").write_text(json.dumps(line))
    run("run-batch", "-i", "in.jsonl", "-o", "out.jsonl")
    answer = json.loads((folder / "out.jsonl").read_text())["response"]["body"]
    assert answer["choices"][0]["message"]["content"] == expected.content
