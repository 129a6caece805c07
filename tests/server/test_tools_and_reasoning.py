import json
import re

import pytest

from hexinfer import SamplingParams

ASK = [{"role": "user", "content": "Weather?"}]
NO_THINKING = {"258": -100}
WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"City": {"enum": ["Oslo", "Köln"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
TWO_CALLS = (
    'Looking.<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
)


@pytest.fixture(params=["whole", "streamed"])
def answer(request, client):
    """Streams are put together by the client's own code."""

    def ask(extra=None, **fields):
        usual = {"model": "tiny", "messages": ASK, "seed": 1, "logit_bias": NO_THINKING}
        fields = usual | {"max_tokens": 2000, "extra_body": extra} | fields
        if request.param == "whole":
            return client.chat.completions.create(**fields).choices[0]
        with client.chat.completions.stream(**fields) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    return ask


def calls(choice):
    found = choice.message.tool_calls or []
    assert len({call.id for call in found}) == len(found)
    assert all(re.fullmatch("[A-Za-z0-9]{9}", call.id) for call in found)  # as Mistral needs
    return [(call.function.name, json.loads(call.function.arguments)) for call in found]


def saying(text):
    """A random model writes no calls, so a grammar puts the words in its mouth."""
    return {"structured_outputs": {"choice": [text]}}


def test_calls_are_returned_apart_from_the_text(answer):
    choice = answer(saying(TWO_CALLS), tools=TOOLS)
    assert calls(choice) == [("weather", {"city": "Köln"}), ("time", {})]
    assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")


def test_only_the_first_call_is_kept_if_they_may_not_be_parallel(answer):
    choice = answer(saying(TWO_CALLS), tools=TOOLS, parallel_tool_calls=False)
    assert calls(choice) == [("weather", {"city": "Köln"})]


@pytest.mark.parametrize(("text", "mode"), [("Sunny.", "auto"), (TWO_CALLS, "none")])
def test_an_answer_with_no_call_is_plain_text(answer, text, mode):
    choice = answer(saying(text), tools=TOOLS, tool_choice=mode)
    assert (choice.message.content, calls(choice), choice.finish_reason) == (text, [], "stop")


def test_a_named_tool_is_enforced(answer):
    choice = answer(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
    assert calls(choice) in ([("weather", {"city": city})] for city in ("Oslo", "Köln"))
    assert not choice.message.content


@pytest.mark.parametrize("seed", range(3))
def test_a_required_tool_is_enforced(answer, seed):
    choice = answer(tools=TOOLS, tool_choice="required", seed=seed)
    valid = [("weather", {"city": "Oslo"}), ("weather", {"city": "Köln"}), ("time", {})]
    assert calls(choice) and all(call in valid for call in calls(choice))
    assert choice.finish_reason == "tool_calls" and not choice.message.content


def test_past_calls_reach_the_template_as_objects(client, library):
    function = {"name": "weather", "arguments": '{"city":"Oslo"}'}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    result = client.chat.completions.create(
        model="tiny",
        messages=history,
        tools=TOOLS,
        max_tokens=1,
        extra_body={"return_token_ids": True},
    )
    assert library.engine.tokenizer.decode(result.prompt_token_ids) == (
        '<s><weather><time>[assistant]{"city": "Oslo"}</s>[tool]Rain</s>[assistant]'
    )


def test_reasoning_is_returned_apart_from_the_answer(answer, library):
    variables, bias = {"opening": "<think>\n"}, {259: 1.5}
    settings = {"allowed_token_ids": [64, 65, 66, 259], "temperature": 5, "top_k": 0}
    params = SamplingParams(seed=1, max_tokens=60, logit_bias=bias, **settings)
    raw = library.chat(ASK, params, chat_template_kwargs=variables)[0].outputs[0].text
    reasoning, _, content = raw.partition("</think>")
    extra = {"chat_template_kwargs": variables, **settings}
    message = answer(extra, logit_bias=bias, max_tokens=60).message
    assert reasoning and content
    assert (message.reasoning, message.reasoning_content) == (reasoning, reasoning)
    assert message.content == content


def test_a_model_reasons_before_a_forced_call_until_its_budget_is_spent(answer):
    named = {"type": "function", "function": {"name": "time"}}
    budget = {"thinking_token_budget": 5}
    choice = answer(budget, tools=TOOLS, tool_choice=named, logit_bias={"258": 100})
    assert choice.message.reasoning == "<think>" * 5 and calls(choice) == [("time", {})]


def test_a_template_can_switch_reasoning_off(answer):
    extra = {"chat_template_kwargs": {"opening": "<think></think>"}, "guided_regex": r"\d+x"}
    choice = answer(extra, logit_bias={"258": 100})
    assert re.fullmatch(r"\d+x", choice.message.content)
    assert not hasattr(choice.message, "reasoning")
