"""The parsers give one result, however the text is cut."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hexinfer.domain.chat.reasoning import ReasoningSplitter
from hexinfer.domain.chat.tool_calls import JSON_LIST, TOOL_CALL_PARSERS, CallParser

HERMES, LLAMA = TOOL_CALL_PARSERS["hermes"], TOOL_CALL_PARSERS["llama3_json"]
TRICKY = r'{"a": ["}", {"b": "\"</tool_call>\\"}]}'
F, G = '{"name": "f", "parameters": {"x": 1}}', '{"name": "g", "arguments": {}}'
F_AND_G = [("f", '{"x": 1}'), ("g", "{}")]


def parse(form, pieces):
    parser, content, calls = CallParser(form, {"f", "g"}), "", []
    for place, piece in enumerate(pieces, start=1):
        text, found = parser.feed(piece, last=place == len(pieces))
        content += text
        for each in found:
            if each.name is not None:
                calls.append((each.name, ""))
            name, arguments = calls[each.index]
            calls[each.index] = (name, arguments + each.arguments)
    return content, calls


def cuts(text):
    return [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (
            HERMES,
            f'<tool_call>{{"name":"f","arguments":{TRICKY}}}</tool_call>',
            "",
            [("f", TRICKY)],
        ),
        (HERMES, f"A<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>B", "AB", F_AND_G),
        (HERMES, '<tool_call>{"arguments": {"x":1}, "name": "f"}', "", F_AND_G[:1]),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", [("g", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x', "", [("f", '{"x')]),
        (HERMES, f"<tool_call>{F[:-1]}\n</tool_call>\n<tool_call>{G}</tool_call>", "", F_AND_G),
        (HERMES, f'<tool_call>{F[:-3]}"5" a"}}}}</tool_call>ok', "ok", [("f", '{"x": "5" a"}}')]),
        (
            HERMES,
            f'<tool_call>{F[:-3]}"5</tool_call><tool_call>{G}</tool_call>',
            "",
            [("f", '{"x": "5'), ("g", "{}")],
        ),
        (
            HERMES,
            f'<tool_call>{{"na</tool_call>\n<tool_call>{G}</tool_call>',
            '<tool_call>{"na</tool_call>\n',
            [("g", "{}")],
        ),
        (HERMES, f'<tool_call>{F[:-3]}"a </to', "", [("f", '{"x": "a </to')]),
        (HERMES, '<tool_call>{"name": "g", "arguments": null}</tool_call>', "", [("g", "{}")]),
        (HERMES, r'<tool_call>{"name": "f", "arguments": "{\"x\": 1}"}', "", F_AND_G[:1]),
        (LLAMA, f"<|python_tag|>{F}; {G}", "", F_AND_G),
        (LLAMA, ' {"type": "function", "name": "g", "parameters": {}}', "", [("g", "{}")]),
        (JSON_LIST, f"[ {F},\n{G}]", "", F_AND_G),
    ],
)
def test_calls_are_found(form, text, content, calls):
    for pieces in cuts(text):
        assert parse(form, pieces) == (content, calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "a < b <tool"),
        (HERMES, F),
        (HERMES, "<tool_call> is a tag"),
        (HERMES, "<tool_call>{oops}</tool_call>"),
        (HERMES, '<tool_call>{"na'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": "words"}</tool_call>'),
        (LLAMA, ' {"name": "Ada", "parameters": {}}'),
        (LLAMA, f"Call it like so: {F}"),
    ],
)
def test_what_is_no_call_stays_as_it_was(form, text):
    for pieces in cuts(text):
        assert parse(form, pieces) == (text, [])


def test_arguments_stream_before_the_call_ends():
    _, (piece,) = CallParser(LLAMA, {"f"}).feed('{"name": "f", "parameters": {"x', last=False)
    assert (piece.name, piece.arguments) == ("f", '{"x')


FRAGMENTS = ["<tool_call>", "</tool_call>", "<|python_tag|>", F, G, F[:29], *'{}[]"\\ ;<a']


@given(st.sampled_from([HERMES, LLAMA]), st.lists(st.sampled_from(FRAGMENTS), min_size=1))
def test_any_text_parses_alike_whole_and_by_the_letter(form, fragments):
    text = "".join(fragments)
    assert parse(form, list(text)) == parse(form, [text])


@pytest.mark.parametrize(
    ("opening", "text", "expected"),
    [
        ("<think>", "\n<think>a </ b</think>\n\nc\n", ("a </ b", "c\n")),
        ("<think>", "<think>cut off </thi", ("cut off </thi", "")),
        ("<think>", " <thin ice", ("", " <thin ice")),
        ("<think>", "<thi", ("", "<thi")),
        ("<think>", "Write <think>a</think>", ("", "Write <think>a</think>")),
        ("", "a</think>b</think>", ("a", "b</think>")),
    ],
)
def test_reasoning_is_split_from_the_answer(opening, text, expected):
    for pieces in cuts(text):
        splitter = ReasoningSplitter(opening, "</think>")
        parts = [splitter.feed(p, last=n == len(pieces)) for n, p in enumerate(pieces, start=1)]
        assert tuple(map("".join, zip(*parts, strict=True))) == expected


@pytest.mark.parametrize("before", ['{"note": "', "<tool_", " "])
def test_beside_a_response_format_only_a_call_that_begins_the_answer_counts(before):
    text = f"{before}<tool_call>{G}"
    for first, second in ((text[:at], text[at:]) for at in range(len(text))):
        parser = CallParser(HERMES, {"g"}, only_first=True)
        parts = parser.feed(first, last=False), parser.feed(second, last=True)
        assert (parts[0][0] + parts[1][0], parser.whole_calls()) == (text, [])
