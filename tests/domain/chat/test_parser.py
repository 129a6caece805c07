"""The parser gives one result, however the text is cut."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hexinfer import StructuredOutputsParams
from hexinfer.domain.chat.conversation import ToolChoice
from hexinfer.domain.chat.formats import CALL_FORMATS, THINK, ChatFormat
from hexinfer.domain.chat.parser import ReplyParser
from hexinfer.domain.chat.reply import Phase, Reply
from support.replies import EDIT, NOW, awkward_arguments, cuts, loaded, parse

FORMS = {form.names[0]: form for form in reversed(CALL_FORMATS)}
EITHER = {"anyOf": [{"type": "string"}, {"type": "integer"}, {"type": "null"}]}
TOOLS = [EDIT, NOW, {"name": "f", "parameters": {"properties": {"x": EITHER}}}, {"name": "g"}]
F, G = '{"name": "f", "arguments": {"x": 1}}', '{"name": "g", "arguments": {}}'
F_AND_G = [("f", '{"x": 1}'), ("g", "{}")]
NEXT = "<|end|><|start|>assistant"


def reply(form, phase=Phase.START, **more):
    form = FORMS.get(form, form)
    return Reply(ChatFormat(form, form.reasoning), phase, ToolChoice.read(TOOLS, "auto"), **more)


def qwen(value):
    return (
        f"<tool_call>\n<function=f>\n<parameter=x>\n{value}\n</parameter>\n</function></tool_call>"
    )


@pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.names[0])
def test_a_format_reads_what_it_writes(form):
    calls = [*((EDIT["name"], each) for each in awkward_arguments(form)), ("now", {})]
    text = form.write(calls)
    for pieces in ([text], list(text)):
        reasoning, content, found = parse(reply(form), pieces)
        assert (reasoning, content, loaded(found)) == ("", "", calls)


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (
            "hermes",
            f"A\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>B",
            ("", "AB", F_AND_G),
        ),
        ("hermes", f"<tool_call>{F[:-1]}\n</tool_call>\n<tool_call>{G}</tool_c", ("", "", F_AND_G)),
        ("hermes", '<tool_call>{"name":"f","arguments":{"x', ("", "", [("f", '{"x')])),
        ("hermes", f"<think><tool_call>{G}</think>\n\nB\n", (f"<tool_call>{G}", "B\n", [])),
        ("hermes", "\n<think>cut off </thi", ("cut off </thi", "", [])),
        ("qwen3_xml", qwen("None") + qwen(1), ("", "", [("f", '{"x": null}'), ("f", '{"x": 1}')])),
        ("qwen3_xml", qwen(1.5), ("", "", [("f", '{"x": "1.5"}')])),
        ("llama3_json", f"<|python_tag|>{F}; {G}", ("", "", F_AND_G)),
        (
            "llama3_json",
            ' {"type": "function", "name": "g", "parameters": {}}',
            ("", "", F_AND_G[1:]),
        ),
        ("mistral", "[THINK]A[/THINK]B[TOOL_CALLS]g[ARGS]{}", ("A", "B", F_AND_G[1:])),
        (
            "gemma4",
            "<|channel>thought\nA<channel|><|tool_call>call:f{x:1}<tool_call|>",
            ("A", "", F_AND_G[:1]),
        ),
        (
            "lfm2",
            "<|tool_call_start|>[f(x=['a\\n', True])]<|tool_call_end|>B",
            ("", "B", [("f", '{"x": ["a\\n", true]}')]),
        ),
        (
            "openai",
            f"<|channel|>analysis<|message|>A{NEXT}<|channel|>final<|message|>B",
            ("A", "B", []),
        ),
        (
            "openai",
            f"<|channel|>commentary<|message|>B{NEXT}"
            "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}",
            ("", "B", F_AND_G[1:]),
        ),
    ],
)
def test_the_parts_are_found(form, text, expected):
    for pieces in cuts(text):
        assert parse(reply(form), pieces) == expected


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", "a < b <tool"),
        ("hermes", F),
        ("hermes", "<tool_call> is a tag \n"),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("hermes", " <thin ice"),
        ("hermes", "Write <think>a</think>"),
        ("llama3_json", ' {"name": "Ada", "parameters": {}}'),
        ("llama3_json", f"Call it like so: {F}"),
    ],
)
def test_what_is_no_call_stays_as_it_was(form, text):
    for pieces in cuts(text):
        assert parse(reply(form), pieces) == ("", text, [])


def test_a_prompt_may_have_opened_the_reasoning():
    begun = Reply(ChatFormat(FORMS["hermes"], THINK), Phase.REASONING)
    assert parse(begun, list("a</think>b</think>")) == ("a", "b</think>", [])


@pytest.mark.parametrize("form", ["hermes", "qwen3_xml", "gemma4", "lfm2"])
def test_a_string_streams_before_it_ends(form):
    text = FORMS[form].write([("edit_file", {"text": "Once upon"})]).partition(" upon")[0]
    start, delta = ReplyParser(reply(form), str).feed(text)
    assert (start.part.name, delta.text) == ("edit_file", '{"text": "Once')


def test_beside_a_response_format_only_a_call_that_begins_the_answer_counts():
    text = f'{{"note": "<tool_call>{G}'
    either = reply("hermes", structure=StructuredOutputsParams(json_object=True))
    assert parse(either, list(text)) == ("", text, [])


@settings(max_examples=150)
@given(st.data(), st.sampled_from(CALL_FORMATS))
def test_any_text_parses_alike_whole_and_by_the_letter(data, form):
    call = form.write([("f", {"x": "a", "y": [1, {"z": "b"}]})])
    pieces = st.tuples(*[st.integers(0, len(call))] * 2).map(
        lambda ends: call[min(ends) : max(ends)]
    )
    starts = st.integers(0, len(call)).map(lambda end: call[:end])
    others = st.sampled_from(
        [*ChatFormat(form, form.reasoning).spelling.split("\0"), *"{]\"'\\ \n"]
    )
    text = "".join(data.draw(st.lists(pieces | starts | others, min_size=1)))
    assert parse(reply(form), [*text, ""]) == parse(reply(form), [text])
