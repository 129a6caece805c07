"""`/v1/messages`, through Anthropic's own client."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from support.actor import call
from support.server import named_events

PATH = "/v1/messages"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY}
TOOLS = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
ASK = {"role": "user", "content": "Weather?"}
USUAL = {"model": "tiny", "max_tokens": 500, "messages": [ASK]}
THINKING = {"type": "enabled", "budget_tokens": 50}
EVERYTHING = f"<think>Hm</think>So\n{call('weather', city='Köln')}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(scope="module")
def client(scripted):
    with scripted.anthropic() as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def answer(request, actor, client):
    def answer(text, **fields):
        actor.will_say(text)
        if request.param == "whole":
            return client.messages.create(**USUAL | fields)
        with client.messages.stream(**USUAL | fields) as stream:
            return stream.get_final_message()

    return answer


def result(use, content):
    return {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": use.id, "content": content}],
    }


def test_each_part_of_an_answer_is_a_block(answer):
    message = answer(EVERYTHING, tools=TOOLS, thinking=THINKING)
    Message.model_validate(message.to_dict())
    thought, text, use = message.content
    assert (thought.thinking, bool(thought.signature), text.text) == ("Hm", True, "So")
    assert (use.name, use.input, message.stop_reason) == ("weather", {"city": "Köln"}, "tool_use")
    assert [block.type for block in answer(EVERYTHING, tools=TOOLS).content] == ["text", "tool_use"]


def test_a_stream_has_the_sdks_events_in_their_order(actor, scripted):
    actor.will_say(EVERYTHING)
    body = USUAL | {"tools": TOOLS, "thinking": THINKING, "stream": True}
    found = named_events(scripted.ask(f"{PATH}?beta=true", body)[1])
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(found)
    blocks = [(f"content_block_{step}", i) for i in range(3) for step in ("start", "delta", "stop")]
    ends = [("message_delta", None), ("message_stop", None)]
    steps = dict.fromkeys((event["type"], event.get("index")) for event in found)
    assert list(steps) == [("message_start", None), *blocks, *ends]


def test_a_later_turn_finds_the_earlier_prompt_cached_whatever_its_billing_line(
    answer, actor, client
):
    def fields(billing, *more):
        texts = (
            f"x-anthropic-billing-header: cch={billing};",
            f"You are number {len(actor.prompts) - len(more) // 2}.",
        )
        system = [{"type": "text", "text": text} for text in texts]
        return {"system": system, "messages": [ASK, *more], "tools": TOOLS, "thinking": THINKING}

    first = answer(EVERYTHING, **fields(1))
    later = fields(
        2, {"role": "assistant", "content": first.content}, result(first.content[2], "Rain")
    )
    used = answer("Wet", **later).usage
    assert actor.prompts[-1].startswith(actor.prompts[-2] + EVERYTHING)
    assert (
        used.cache_read_input_tokens
        >= first.usage.input_tokens + first.usage.cache_read_input_tokens
    )
    counted = client.messages.count_tokens(model="tiny", **later).input_tokens
    assert counted == used.input_tokens + used.cache_read_input_tokens


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("ab;c", "end_turn", None)),
        ({"stop_sequences": [";"]}, ("ab", "stop_sequence", ";")),
        ({"max_tokens": 1}, ("a", "max_tokens", None)),
        (
            {"messages": [ASK | {"content": "a" * 2027}]},
            ("ab", "model_context_window_exceeded", None),
        ),
    ],
)
def test_the_stop_reason_says_what_ended_it(answer, fields, expected):
    message = answer("ab;c", **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_a_budget_ends_the_thinking(answer):
    thought, text = answer("<think>abcOK", thinking=THINKING | {"budget_tokens": 2}).content
    assert (thought.thinking, text.text) == ("ab", "OK")


def test_a_last_message_of_the_assistants_is_continued(answer, actor):
    answer("lo", messages=[ASK, {"role": "assistant", "content": "Hel"}])
    assert actor.prompts[-1].endswith("[assistant]Hel")


def test_a_deferred_tool_is_described_where_it_is_found_and_an_image_is_left_out(answer, actor):
    tools = [WEATHER, WEATHER | {"name": "tide", "defer_loading": True}]
    first = answer(call("weather", city="a"), tools=tools)
    found = result(first.content[0], [IMAGE, {"type": "tool_reference", "tool_name": "tide"}])
    history = [ASK, {"role": "assistant", "content": first.content}, found]
    choice = {"type": "tool", "name": "tide"}
    (use,) = answer(
        call("tide", city="b"), tools=tools, messages=history, tool_choice=choice
    ).content
    before, after = actor.prompts[-2:]
    assert use.name == "tide" and "tide" not in before and after.startswith(before)
    assert "image left out" in after and '"tide"' in after


def test_the_sdks_tool_runner_sends_again_what_a_thread_would_have_held(actor, client):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        actor.will_say("Wet")
        return "Rain"

    actor.will_say(said := call("weather", city="Oslo"))
    last = client.beta.messages.tool_runner(**USUAL, tools=[weather]).until_done()
    before, after = actor.prompts[-2:]
    assert last.content[0].text == "Wet" and after.startswith(before + said) and "Rain" in after


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
        ({"messages": [ASK | {"content": [{"type": "text"}]}]}, "messages.0.content.0.text"),
        ({"messages": [ASK | {"content": [IMAGE]}]}, "messages[0].content[0]"),
        ({"messages": [ASK] * 16_385}, "at most 16384"),
        ({"messages": [ASK | {"content": "a" * 3000}]}, "prompt is too long: 3019 tokens > 2047"),
        ({"compaction": {"type": "summarize"}}, "compaction is not supported"),
        ({"stop_sequences": ["a"] * 33}, "stop_sequences"),
        ({"tools": [{"name": "f"}]}, "tools.0.input_schema"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
    ],
)
def test_a_bad_field_is_refused_by_name_in_anthropics_shape(scripted, fields, cause):
    status, text = scripted.ask(PATH, USUAL | fields)
    body = json.loads(text)
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert cause in body["error"]["message"]


def test_other_refusals_have_anthropics_shape_too(client, scripted):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.with_options(api_key="three").messages.create(**USUAL)
    assert refusal.value.body["type"] == "error" and refusal.value.request_id
    huge = {"x-api-key": "two", "Content-Length": str(1 << 40)}
    assert "request_too_large" in scripted.ask(f"{PATH}/count_tokens", b"", headers=huge)[1]
    assert json.loads(scripted.ask(f"{PATH}/batches")[1])["type"] == "error"
