"""What a scripted model says lands in the right field, whole and streamed."""

import contextlib

import openai
import pytest

from hexinfer import LLM, SamplingParams
from support.logits import Ventriloquist
from support.server import serving_in_process

ASK = {"role": "user", "content": "Weather?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in "fg"]
CALL = '{"name": "f", "arguments": {"city": "a;b"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
MADE = [("f", '{"city": "a;b"}')]
FORMAT = {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}
PARSERS = {"qwen3": "hermes", "deepseek_r1": "llama3_json"}


@pytest.fixture(scope="module")
def stage(actor):
    with contextlib.ExitStack() as stack:
        clients = {
            name: stack.enter_context(
                serving_in_process(actor.engine, reasoning_parser=name, tool_call_parser=calls)
            )
            for name, calls in PARSERS.items()
        }

        def prepare(text="", parser="qwen3"):
            actor.will_say(text)
            return clients[parser]

        yield prepare


@pytest.fixture(params=["whole", "streamed"])
def say(request, stage):
    """Returns the reasoning, the content, the calls and the finish reason."""

    def say(text, parser="qwen3", messages=(ASK,), **fields):
        create, stream = stage(text, parser).chat.completions.create, request.param == "streamed"
        reply = create(model="tiny", messages=messages, seed=0, stream=stream, extra_body=fields)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        reasoning, content, calls = "", "", []
        for part in (choice.delta if stream else choice.message for choice in choices):
            reasoning += getattr(part, "reasoning", "")
            content += part.content or ""
            for call in part.tool_calls or ():
                name, begun = (call.function.name, "") if call.function.name else calls.pop()
                calls.append((name, begun + call.function.arguments))
        return reasoning, content, calls, choices[-1].finish_reason

    return say


@pytest.mark.parametrize("parser", PARSERS)
def test_special_tags_part_reasoning_from_content(say, parser):
    assert say("<think>A</think>B<s>", parser) == ("A", "B", [], "stop")


def test_the_library_takes_a_chats_text_apart_and_can_send_it_back(tagged_model):
    speaker = Ventriloquist()
    with LLM(tagged_model, adapters=[speaker], threads=1) as llm:
        text = f"<think>A</think>B\n{TAGGED}"
        speaker.script = llm.engine.tokenizer.encode(f"{text}</s>", add_special_tokens=False)
        (first,) = llm.chat([ASK], SamplingParams(max_tokens=99), tools=TOOLS)
        (answer,) = first.outputs
        second = llm.engine.prepare_chat([ASK, answer.message], tools=TOOLS)
    assert (answer.text, answer.reasoning, answer.content) == (text, "A", "B")
    assert [(call.name, call.arguments) for call in answer.tool_calls] == MADE
    assert second.text.startswith(first.prompt + text)


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}, {"response_format": FORMAT}])
@pytest.mark.parametrize(("budget", "kept"), [(0, ""), (3, "ABC")])
def test_a_budget_ends_the_reasoning(say, fields, budget, kept):
    answer = '{"city": "Oslo"}'
    said = say(f"<think>{kept}D{answer}", thinking_token_budget=budget, **fields)
    assert said == (kept, answer, [], "stop")
    assert say("<think>A</think>B", thinking_token_budget=3)[:2] == ("A", "B")


def test_deepseek_r1_reasons_with_no_opening_tag(say):
    assert say("A</think>B", "deepseek_r1") == ("A", "B", [], "stop")
    assert say("ABC", "deepseek_r1", max_tokens=2) == ("AB", "", [], "length")
    assert say("B", "deepseek_r1") == ("", "B", [], "stop")


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize(
    ("begun", "text", "expected"),
    [
        ({"content": "<think>So"}, "A</think>B", ("A", "B")),
        ({"reasoning": "So"}, "A</think>B", ("A", "B")),
        ({"content": "<think>So</think>Hm"}, "B", ("", "B")),
        ({"content": "Write <think>"}, "B", ("", "B")),
    ],
)
def test_a_continued_message_goes_on_in_the_field_where_it_stopped(
    say, parser, begun, text, expected
):
    messages = [ASK, {"role": "assistant"} | begun]
    assert say(text, parser, messages, continue_final_message=True)[:2] == expected


@pytest.mark.parametrize("choice", ["required", TOOLS[0]])
def test_a_stop_string_does_not_cut_a_forced_call(say, choice):
    assert say(TAGGED, tools=TOOLS, tool_choice=choice, stop=";")[2] == MADE


@pytest.mark.parametrize("broken", ["oops", "NaN"])
def test_only_valid_arguments_finish_as_tool_calls(say, broken):
    """A regex holds the whole text, so nothing else holds the calls to their tools."""
    text = TAGGED + TAGGED.replace('"a;b"', broken)
    assert say(text, tools=TOOLS, guided_regex="(?s).*")[3] == "stop"


def test_a_call_that_was_cut_off_can_be_sent_back(stage):
    create = stage(TAGGED).chat.completions.create
    (cut,) = create(model="tiny", messages=[ASK], tools=TOOLS, max_tokens=40).choices
    (call,) = cut.message.tool_calls
    assert cut.finish_reason == "length" and call.function.arguments == '{"city": "a'
    history = [ASK, cut.message, {"role": "tool", "tool_call_id": call.id, "content": "Bad JSON"}]
    stage("Sorry")
    assert create(model="tiny", messages=history).choices[0].message.content == "Sorry"


@pytest.mark.parametrize(("parser", "text"), [("qwen3", TAGGED), ("deepseek_r1", CALL)])
def test_a_model_may_call_a_tool_or_answer_in_the_response_format(say, parser, text):
    fields = {"tools": TOOLS, "response_format": FORMAT}
    assert say(text, parser, **fields) == ("", "", MADE, "tool_calls")
    assert say(f"<think>A</think>{text}", parser, **fields) == ("A", "", MADE, "tool_calls")
    answer = '{"city": "Oslo"}'
    assert say(answer, parser, **fields) == ("", answer, [], "stop")
    assert say("Prose", parser, max_tokens=1, **fields)[1] != "P"


@pytest.mark.parametrize(("parser", "text"), [("qwen3", TAGGED), ("deepseek_r1", CALL)])
def test_a_tool_gets_only_arguments_that_fit(say, parser, text):
    only = CITY | {"properties": {"city": {"const": "a;b"}}, "additionalProperties": False}
    exact = {"type": "function", "function": {"name": "f", "parameters": only}}
    tools = [exact, TOOLS[1]]
    assert say(text, parser, tools=tools) == ("", "", MADE, "tool_calls")
    assert say(f"<think>A</think>{text}", parser, tools=tools) == ("A", "", MADE, "tool_calls")
    assert say("Sunny {<b>", parser, tools=tools) == ("", "Sunny {<b>", [], "stop")
    wrong = text.replace("a;b", "xyz")
    assert say(wrong.replace('"f"', '"g"'), parser, tools=tools)[2] == [("g", '{"city": "xyz"}')]
    for said in (wrong, f"So {wrong}", f"{text}\n{wrong}", text + CALL.replace("a;b", "xyz")):
        for fields in ({}, {"response_format": FORMAT}):
            calls = say(said, parser, tools=tools, max_tokens=120, **fields)[2]
            assert not any(name == "f" and "xyz" in arguments for name, arguments in calls)


def test_prose_and_several_calls_share_an_answer(say):
    said = say(f"So:\n{TAGGED}\n{TAGGED}", tools=TOOLS)
    assert said == ("", "So:", MADE * 2, "tool_calls")


def test_allowed_tools_are_the_only_ones_called(say):
    def only(name, mode):
        subset = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": subset}}

    assert say(TAGGED, **only("f", "auto"))[2:] == (MADE, "tool_calls")
    for mode in ("auto", "required"):
        assert say(TAGGED, **only("g", mode))[2:] == ([("g", MADE[0][1])], "tool_calls")
    with pytest.raises(openai.BadRequestError, match="Add it to tools"):
        say("", **only("h", "auto"))


@pytest.mark.parametrize(
    "refused", [{"content": [{"type": "refusal", "refusal": "No"}]}, {"refusal": "No"}]
)
def test_an_earlier_refusal_reads_as_what_the_assistant_said(stage, refused):
    def prompt(message):
        history, extra = [ASK, {"role": "assistant"} | message, ASK], {"return_token_ids": True}
        create = stage("a").chat.completions.create
        return create(model="tiny", messages=history, extra_body=extra).prompt_token_ids

    assert prompt(refused) == prompt({"content": "No"})


def test_a_top_p_of_zero_is_greedy(say):
    assert say("", top_p=0, max_tokens=12) == say("", temperature=0, max_tokens=12)


@pytest.mark.parametrize(("length", "more"), [(3000, None), (200_000, None), (2000, 100)])
def test_too_long_a_request_is_refused_in_the_words_that_clients_look_for(say, length, more):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as refusal:
        say("", messages=[{"role": "user", "content": "a" * length}], max_tokens=more)
    assert refusal.value.code == "context_length_exceeded"


def test_echoed_scores_are_the_same_once_the_prompt_is_cached(stage):
    def scores():
        fields = {"n": 2, "echo": True, "logprobs": 1, "max_tokens": 3, "seed": 1, "stream": True}
        found = [[], []]
        for chunk in stage().completions.create(model="tiny", prompt=[5, 6, 7] * 400, **fields):
            found[chunk.choices[0].index] += chunk.choices[0].logprobs.token_logprobs
        return found

    first = scores()
    assert scores() == first and first[0][:1200] == first[1][:1200] and len(first[1]) == 1203


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stop", "offsets"), [("cde", [0, 1, 2, 2, 2]), ("cdx", [0, 1, 2, 3, 4])])
def test_offsets_stay_within_the_text_that_a_stop_string_leaves(stage, stream, stop, offsets):
    fields = {"prompt": "x", "stop": stop, "logprobs": 0, "max_tokens": 5, "stream": stream}
    reply = stage("abcde").completions.create(model="tiny", **fields)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert [at for choice in choices for at in choice.logprobs.text_offset] == offsets
    assert [t for choice in choices for t in choice.logprobs.tokens] == list("abcde")
