"""Images through the three APIs, with their own clients."""

import json

import anthropic
import openai
import pytest

from hexinfer import EngineOptions
from hexinfer.engine import AsyncEngine
from hexinfer.wiring import build_engine
from support.server import hosting, tiny_app
from support.vision import VisionModel, data_url, picture

A, B = (data_url(picture(40, 30, seed)) for seed in range(2))
GREEDY = {"model": "tiny", "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = VisionModel("idefics3", tmp_path_factory.mktemp("vision"))
    limits = {"limit_mm_per_prompt": {"image": 2}, "max_image_pixels": 10_000}
    options = EngineOptions(device="cpu", threads=1, max_image_bytes=2000, **limits)
    engine = AsyncEngine(build_engine(model.folder, options))
    with hosting(tiny_app(engine)) as server:
        yield server
    engine.close()


def chat(server, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
    with server.client() as client:
        return client.chat.completions.create(messages=messages, max_tokens=16, **GREEDY), messages


def block(url):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "image", "source": source}


def test_the_three_apis_give_one_prompt_and_count_its_tokens(server):
    first, messages = chat(server, A, B)
    text, tokens = first.choices[0].message.content, first.usage.prompt_tokens
    assert chat(server, B, A)[0].choices[0].message.content != text
    assert json.loads(server.ask("/tokenize", {"messages": messages})[1])["count"] == tokens
    parts = [{"type": "input_image", "image_url": url} for url in (A, B)]
    turns = [{"role": "user", "content": [*parts, {"type": "input_text", "text": "What?"}]}]
    with server.client() as client:
        response = client.responses.create(input=turns, max_output_tokens=16, **GREEDY)
        later = client.responses.create(
            input="And?", previous_response_id=response.id, max_output_tokens=1, **GREEDY
        )
    assert (response.output_text, response.usage.input_tokens) == (text, tokens)
    assert later.usage.input_tokens_details.cached_tokens > tokens - 16
    turns = [{"role": "user", "content": [block(A), block(B), {"type": "text", "text": "What?"}]}]
    with server.anthropic() as client:
        assert (
            client.messages.create(messages=turns, max_tokens=16, **GREEDY).content[0].text == text
        )
        assert client.messages.count_tokens(messages=turns, model="tiny").input_tokens == tokens
    assert json.loads(server.ask("/page/model")[1])["takes_images"]


def test_a_tool_may_answer_with_an_image(server):
    def anthropic_tokens(content):
        turns = [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": [{"type": "tool_use", "input": {}, **call}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", **content}]},
        ]
        return client.messages.count_tokens(messages=turns, model="tiny").input_tokens

    def responses_tokens(output):
        items = [
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": output},
        ]
        return client.responses.create(
            input=items, max_output_tokens=1, **GREEDY
        ).usage.input_tokens

    call = {"id": "1", "name": "look"}
    with server.anthropic() as client:
        added = anthropic_tokens({"content": [block(A)]}) - anthropic_tokens({"content": ""})
    with server.client() as client:
        image = [{"type": "input_image", "image_url": A}]
        assert responses_tokens(image) - responses_tokens("") == added > 5 * 4


def test_a_bad_image_gets_a_400_that_names_the_cure(server, tmp_path):
    picture(8, 8).save(file := tmp_path / "a.png")
    for urls, message in (
        ([A] * 3, "--limit-mm-per-prompt"),
        ([data_url(picture(101, 100))], "--max-image-pixels"),
        ([A + "A" * 4000], "--max-image-bytes"),
        ([A[:-60]], "damaged"),
        ([f"{server.url}/health"], "--allowed-media-domains"),
        ([file.as_uri()], "--allowed-local-media-path"),
        ([None], "needs its image"),
        ([[[1, 2]]], "An image is"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            chat(server, *urls)
    stored = [{"role": "user", "content": [{"type": "image", "source": {"type": "file"}}]}]
    with server.anthropic() as client, pytest.raises(anthropic.BadRequestError, match="base64"):
        client.messages.create(messages=stored, max_tokens=1, **GREEDY)
