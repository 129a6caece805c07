"""Whatever a reply's grammar lets a model write, the parser reads as valid calls."""

import functools
import json
import re

import jsonschema
import pytest

from hexinfer import RequestError, StructuredOutputsParams
from hexinfer.domain.chat.conversation import ToolChoice
from hexinfer.domain.chat.formats import CALL_FORMATS, GENERAL, ChatFormat
from hexinfer.domain.chat.reply import Phase, Reply
from hexinfer.domain.chat.tools import Tool
from support.replies import EDIT, NOW, Speller, awkward_arguments, loaded, parse

FORMS = {form.names[0]: form for form in reversed(CALL_FORMATS)}
NOTATIONS = [FORMS[name] for name in ("hermes", "qwen3_xml", "deepseek_v32", "gemma4", "lfm2")]
NODE = {
    "type": "object",
    "properties": {"id": {"type": "integer", "minimum": 3}, "next": {"$ref": "#/$defs/Node"}},
    "required": ["id"],
}
BOOK = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "note": {"type": "string", "minLength": 1, "maxLength": 4},
        "seat": {"anyOf": [{"enum": ["aisle", "a", 7]}, {"type": "null"}]},
        "share": {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        "tags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
        "x:y": {"$ref": "#/$defs/Node"},
    },
    "required": ["seat", "code"],
    "additionalProperties": False,
    "$defs": {"Node": NODE},
}
SCHEMAS = {"book": BOOK, "book_all": {"additionalProperties": {"type": "integer"}}}
TOOLS = [{"name": name, "parameters": schema, "strict": True} for name, schema in SCHEMAS.items()]
PATCH = 'start: line+ "end"\nline: "+" /.*/ "\\n" | "(" start ")"'


def each(forms):
    return pytest.mark.parametrize("form", forms, ids=lambda form: form.names[0])


@functools.cache
def speller(form):
    return Speller(ChatFormat(form, form.reasoning).spelling)


def reply(form, tools, mode="auto", **more):
    choice = tools if isinstance(tools, ToolChoice) else ToolChoice.read(tools, mode)
    return Reply(ChatFormat(form, form.reasoning), Phase.START, choice, **more)


def custom(form, **grammar):
    function = {"name": "run", "parameters": {"properties": {"input": {"type": "string"}}}}
    tool = Tool.of(function, StructuredOutputsParams(**grammar))
    return reply(form, ToolChoice.of([Tool.of(NOW), tool], "required"))


def habits(form):
    """What lets a random walk leave a string or a list."""
    ends = [getattr(form.arguments, name, "") for name in ("closing", "quote", "padding")]
    return [f"{ends[2]}{ends[0]}{ends[1]}<", '"', "}", "]", ")", ",", "1", "end"]


@each([*CALL_FORMATS, GENERAL])
def test_every_call_that_the_grammar_allows_is_valid(form):
    shape, count = reply(form, TOOLS, "required"), 0
    shape = Reply(shape.format, Phase.ANSWER, shape.choice)
    for seed in range(12):
        if (text := speller(form).babble(shape, seed, habits(form))) is not None:
            _, content, calls = parse(shape, list(text))
            assert calls and not content, text
            for name, arguments in loaded(calls):
                jsonschema.validate(arguments, SCHEMAS[name])
            count += 1
    assert count >= 4


@each([*CALL_FORMATS, GENERAL])
def test_reasoning_text_and_awkward_calls_are_allowed_and_wrong_calls_are_not(form):
    shape, accepts, thought = reply(form, [EDIT, NOW]), speller(form).accepts, form.reasoning
    before = f"{thought.opening}Hm{thought.closing}"
    text = f"{thought.channels[0]}So <b>" if thought.channels else "So <b>"
    assert accepts(shape, before + text)
    before += text + thought.closing if thought.channels else "" if form.bare else text
    for arguments in awkward_arguments(form)[:: 2 if form is FORMS["gemma4"] else 1]:
        assert accepts(shape, before + form.write([("edit_file", arguments)]))
    assert accepts(shape, form.write([("now", {})] * (1 if thought.channels else 2)))
    for arguments in ({}, {"text": "a", "count": "b"}, {"text": "a", "other": 1}):
        assert not accepts(shape, before + form.write([("edit_file", arguments)]))
    assert accepts(shape, form.write([("other", {})])) == (form is FORMS["llama3_json"])


@each(NOTATIONS)
def test_a_custom_tools_grammar_sees_its_input_as_the_tool_will(form):
    shape, accepts = custom(form, grammar=PATCH), speller(form).accepts
    for text, valid in [
        ('+a\\b "c" <d></e>\t\n(+ü\nend)end', True),
        ("+a\nend!", False),
        ("+a\\nend", False),
        ("+a\n", False),
    ]:
        assert accepts(shape, form.write([("run", {"input": text})])) == valid
    pattern = r'[a"\\<\n]{2,5}x.*'
    shape, inputs = custom(form, regex=pattern), []
    for seed in range(12):
        if text := speller(form).babble(shape, seed, habits(form)):
            inputs += [given["input"] for _, given in loaded(parse(shape, [text])[2]) if given]
    assert len(inputs) > 2 and all(re.fullmatch(pattern, each) for each in inputs)


@each(NOTATIONS)
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        {"type": ["array", "string"], "pattern": "(?!a)"},
        {"$ref": "https://elsewhere.example/schema"},
        {"type": "list"},
    ],
)
def test_what_cannot_be_enforced_is_refused_only_for_a_strict_tool(form, schema):
    tool = {"name": "f", "parameters": {"properties": {"a": schema}}}
    assert speller(form).accepts(reply(form, [tool]), form.write([("f", {"a": [1, 1]})]))
    with pytest.raises(RequestError, match="strict tool f"):
        speller(form).matcher(reply(form, [tool | {"strict": True}]))


@pytest.mark.parametrize("required", [3, 70])
def test_an_object_may_have_more_properties_than_a_rule_can_track(required):
    form, keys = FORMS["hermes"], [f"k{place}" for place in range(80)]
    schema = {"properties": {key: {"type": "integer"} for key in keys}, "required": keys[:required]}
    shape = reply(form, [{"name": "f", "parameters": schema}])
    for written, valid in ((keys, True), (keys[1:], False), (keys[: required - 1], False)):
        assert speller(form).accepts(shape, form.write([("f", dict.fromkeys(written, 1))])) == valid


@each([FORMS["hermes"], FORMS["llama3_json"], FORMS["openai"]])
def test_beside_a_response_format_the_answer_is_that_json_or_calls(form):
    structure = StructuredOutputsParams(json={"type": "object", "required": ["city"]})
    shape, accepts = reply(form, [NOW], structure=structure), speller(form).accepts
    channel = "".join(form.reasoning.channels[:1])
    assert accepts(shape, channel + json.dumps({"city": 1}))
    assert accepts(shape, form.write([("now", {})]))
    assert not accepts(shape, f"{channel}Prose") and not accepts(shape, channel + "{}")
