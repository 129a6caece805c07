"""`/v1/responses`, through OpenAI's own client."""

import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from hexinfer.server.http.errors import ApiError
from hexinfer.server.openai.responses.store import ResponseStore, Stored
from support.actor import call
from support.server import named_events

PATH = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
LINES = {"type": "grammar", "syntax": "lark", "definition": 'start: ("+" /.*/ "\\n")+ "end"'}
PATCH = {"type": "custom", "name": "patch", "format": LINES}
MAPS = {"type": "namespace", "name": "maps", "description": "Places.", "tools": [WEATHER]}
TOOLS = [WEATHER, PATCH, MAPS, {"type": "web_search"}]
INPUT = '+say "hi"\\\nend'
EVERYTHING = "\n".join(
    ["<think>Hm</think>So", call("maps__weather", city="Köln"), call("patch", input=INPUT)]
)


@pytest.fixture(scope="module")
def client(scripted):
    with scripted.client() as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def respond(request, actor, client):
    def respond(text, **fields):
        actor.will_say(text)
        fields = {"model": "tiny", "input": "Weather?"} | fields
        if request.param == "whole":
            return client.responses.create(**fields)
        *_, last = client.responses.create(**fields, stream=True)
        return last.response

    return respond


def test_each_part_of_an_answer_is_an_item(respond):
    response = respond(EVERYTHING, tools=TOOLS)
    Response.model_validate(response.to_dict())
    thought, message, function, custom = response.output
    assert (thought.content[0].text, message.role, response.output_text) == (
        "Hm",
        "assistant",
        "So",
    )
    assert (function.namespace, function.name) == ("maps", "weather")
    assert json.loads(function.arguments) == {"city": "Köln"}
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", INPUT)
    assert response.status == "completed"
    assert response.usage.output_tokens_details.reasoning_tokens == len(["H", "m", "</think>"])


def test_a_stream_has_the_sdks_events_in_their_order(actor, scripted, client):
    actor.will_say(EVERYTHING)
    found = named_events(scripted.ask(PATH, {"input": "?", "tools": TOOLS, "stream": True})[1])
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(found)
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    kinds = [event["type"].removeprefix("response.") for event in found]
    expected = ["created", "in_progress"]
    for name in (
        "reasoning_text",
        "output_text",
        "function_call_arguments",
        "custom_tool_call_input",
    ):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if "_text" in name else inner
        expected += ["output_item.added", *inner, "output_item.done"]
    assert [k for k, next_ in itertools.pairwise(kinds) if k != next_] == expected
    done = [event["item"] for event in found if event["type"] == "response.output_item.done"]
    assert kinds[-1] == "completed" and found[-1]["response"]["output"] == done
    actor.will_say(EVERYTHING)
    with client.responses.stream(model="tiny", input="?", tools=TOOLS) as stream:
        snapshots = [event.snapshot for event in stream if hasattr(event, "snapshot")]
    assert "So" in snapshots and snapshots[-1] == done[2]["arguments"]


def test_a_custom_tools_regex_is_enforced(respond):
    digits = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": r"\d{3}"}}
    choice = {"type": "custom", "name": "patch"}
    (item,) = respond(call("patch", input="abc"), tools=[digits], tool_choice=choice).output
    assert item.input.isdigit() and len(item.input) == 3


@pytest.mark.parametrize("way", ["previous", "items", "references", "encrypted"])
def test_a_later_turn_finds_the_whole_earlier_prompt_cached(respond, actor, way):
    asked = [{"role": "user", "content": f"Weather by {way}?"}]
    usual = {
        "tools": TOOLS,
        "instructions": "Be brief.",
        "include": ["reasoning.encrypted_content"],
    }
    first = respond(EVERYTHING, input=asked, **usual)
    items = [item.to_dict() for item in first.output]
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Rain"}
        for item in items[2:]
    ]
    fields = {
        "previous": {"previous_response_id": first.id, "input": results},
        "items": {"input": asked + items + results},
        "references": {
            "input": [*asked, *({"type": "item_reference", "id": i["id"]} for i in items), *results]
        },
        "encrypted": {"input": [*asked, items[0] | {"content": None}, *items[1:], *results]},
    }[way]
    second = respond("Wet", **fields, **usual)
    assert actor.prompts[-1].startswith(actor.prompts[-2] + EVERYTHING)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_developer_messages_stand_where_they_were_sent(respond, actor):
    parts = [{"type": "input_text", "text": "B"}]
    respond("ok", input=[{"role": "user", "content": "A"}, {"role": "developer", "content": parts}])
    assert actor.prompts[-1] == "<s>[user]A</s>[system]B</s>[assistant]"


def test_a_tool_that_the_client_finds_can_be_called_and_leaves_the_prefix_alone(respond, actor):
    search = {"type": "tool_search", "execution": "client", "parameters": CITY}
    first = respond(call("tool_search", city="a"), tools=[search])
    (item,) = first.output
    assert (item.type, item.arguments) == ("tool_search_call", {"city": "a"})
    found = [{"type": "tool_search_output", "call_id": item.call_id, "tools": [MAPS]}]
    said = call("maps__weather", city="b")
    second = respond(said, tools=[search], input=found, previous_response_id=first.id)
    assert second.output[0].namespace == "maps"
    assert actor.prompts[-1].startswith(actor.prompts[-2]) and "Places." in actor.prompts[-1]


def test_a_format_holds_the_text(actor, client):
    class Place(pydantic.BaseModel):
        city: str

    actor.will_say('X"city": "Oslo"}')
    parsed = client.responses.parse(
        model="tiny",
        input="?",
        text_format=Place,
        extra_body={"logit_bias": {"258": -100, "27": -100, "198": -100}},
    )
    assert parsed.output_parsed == Place(city="Oslo")


def test_an_answer_that_is_cut_off_says_so(respond):
    response = respond(call("patch", input=INPUT), tools=TOOLS, max_output_tokens=48)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.output[0].status, response.output[0].input) == ("incomplete", "+say")


def test_a_stored_response_is_its_keys_alone_until_it_is_deleted(respond, scripted, client):
    response = respond("Hi", metadata={"a": "b"})
    assert client.responses.retrieve(response.id).to_dict() == response.to_dict()

    def is_unknown(caller, identifier):
        for ask in (
            caller.responses.retrieve,
            caller.responses.delete,
            lambda it: caller.responses.create(input="?", previous_response_id=it),
        ):
            with pytest.raises(openai.NotFoundError):
                ask(identifier)

    is_unknown(client.with_options(api_key="two"), response.id)
    is_unknown(client, respond("Hi", store=False).id)
    client.responses.delete(response.id)
    is_unknown(client, response.id)


def test_a_full_store_drops_the_oldest_of_the_key_that_holds_most():
    entry = Stored(b"a" * 1000, b"")
    store = ResponseStore(3 * entry.size)
    for owner, name in ("a1", "b1", "b2", "b3", "b4"):
        store.put(owner, name, entry)
    store.put("b", "huge", Stored(b"a" * 10_000, b""))
    assert store.get("a", "1") == store.get("b", "3") == store.get("b", "4") == entry
    for name in ("1", "2", "huge"):
        with pytest.raises(ApiError):
            store.get("b", name)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": None}, "input: Field required"),
        ({"input": []}, "input: it has no message"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id: Field required"),
        ({"input": [{"type": "compaction"}]}, "input.0: it must be an object whose type is one of"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        ({"input": [{"role": "user", "content": ""}] * 16_385}, "at most 16384"),
        ({"input": "a" * 3000}, "maximum context length"),
        ({"tools": [{"type": "function"}]}, "tools.0.name: Field required"),
        ({"tools": [MAPS | {"tools": [WEATHER] * 1025}]}, "at most 1024"),
        ({"tools": [PATCH | {"format": LINES | {"definition": "start: ("}}]}, "the tool patch"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice forces"),
        ({"tools": TOOLS[3:], "tool_choice": "required"}, "tool_choice asks for a tool"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"background": True}, "background is not supported"),
    ],
)
def test_a_bad_field_is_refused_by_name(scripted, fields, cause):
    status, text = scripted.ask(PATH, {"input": "?"} | fields)
    assert status == 400 and cause in json.loads(text)["error"]["message"]


def test_a_stream_that_fails_raises_in_the_client(client):
    impossible = {"bad_words": ["{", "<", "\n"], "text": {"format": {"type": "json_object"}}}
    with pytest.raises(openai.APIError, match="ruled out"):
        list(client.responses.create(input="?", stream=True, extra_body=impossible))
