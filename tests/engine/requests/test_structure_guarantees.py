"""A finished structured answer is valid, and an accepted structure does not fail halfway."""

import itertools
import json
import operator
import shutil
import threading

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers

from hexinfer import LLM, RequestError, SamplingParams, StructuredOutputsParams
from hexinfer.adapters.grammar import LLGuidanceCompiler
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from support.logits import Ventriloquist
from support.models import SMOLLM_135M, edit_json

COMPARE = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


@pytest.fixture(scope="module")
def speaker():
    return Ventriloquist()


@pytest.fixture(scope="module")
def llm(tiny_model, tmp_path_factory, speaker):
    """Its vocabulary has every kind of token that a grammar and a decoder might read apart."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("odd") / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken(text) for text in ("<think>", "</think>", "é", "?\n")])
    tokenizer.add_special_tokens(["[INST]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", pad_token="!")
    edit_json(folder / "generation_config.json", eos_token_id=[257, tokenizer.token_to_id("}")])
    with LLM(folder, adapters=[speaker], threads=1) as llm:
        yield llm


def encode(llm, text):
    return llm.engine.tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture
def try_to_say(llm, speaker):
    def say(text, structure, **settings):
        speaker.script = [*(encode(llm, text) if isinstance(text, str) else text), 257]
        params = SamplingParams(structured_outputs=structure, max_tokens=200, seed=0, **settings)
        answer = llm.generate("Go", params)[0].outputs[0]
        speaker.script = []
        assert answer.finish_reason == "stop", answer.stop_reason
        return answer.text

    return say


@pytest.mark.parametrize("wish", ["0", "0.0", "0." + "0" * 30])
@pytest.mark.parametrize("inline", [False, True])
def test_an_exclusive_bound_is_never_the_answer(try_to_say, wish, inline):
    schema = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    structure = {"grammar": f"start: %json {json.dumps(schema)}"} if inline else {"json": schema}
    assert 0 < json.loads(try_to_say(wish, structure, logit_bias={257: 50})) <= 0.5


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_numbers_are_allowed_exactly_within_their_bounds(llm, kind):
    compiler = LLGuidanceCompiler(llm.engine.tokenizer)
    sizes = ["1", "2", "10", str(2**53 + 4)]
    if kind == "number":
        sizes = ["1", "2", "10", "0.05", "0.5", "0.7", "1.2", "1.5", "1.00000000000000000001"]
    texts = ["0", *sizes, *(f"-{size}" for size in sizes)]
    for low, high in itertools.combinations([-10, -1.5, -1, 0, 0.5, 1, 1.5, 2**53 + 3], 2):
        for keys in itertools.product(list(COMPARE)[:2], list(COMPARE)[2:]):
            bounds = dict(zip(keys, (low, high), strict=True))
            valid = {
                text
                for text in texts
                if all(COMPARE[key](json.loads(text), bound) for key, bound in bounds.items())
            }
            try:
                start = compiler.compile(
                    StructuredOutputsParams(json={"type": kind} | bounds), [257]
                )
            except RequestError:
                assert not valid
                continue
            allowed = {text for text in texts if accepts(start.copy(), encode(llm, text))}
            assert {text for text in valid if len(text) < 9} <= allowed <= valid, bounds


def accepts(matcher, tokens):
    for token in tokens:
        if not matcher.allowed >> token & 1:
            return False
        matcher.advance(token)
    return matcher.accepting


def test_thousands_of_choices_are_served(try_to_say):
    assert try_to_say("c2099", {"choice": [f"c{n}" for n in range(2100)]}) == "c2099"
    assert try_to_say("", {"choice": ["", "a"]}) == try_to_say("a", {"choice": [""]}) == ""


def test_hundreds_of_optional_properties_are_served(try_to_say):
    properties = {f"p{n}": {"type": "integer"} for n in range(600)}
    text = '{"p1": 1, "p7": 2, "p599": 3}'
    assert try_to_say(text, {"json": {"type": "object", "properties": properties}}) == text


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "array", "uniqueItems": False}, "[1, 1]"),
        ({"type": "object", "propertyNames": {"type": "string"}}, '{"a": 1}'),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-9000000000000000000"),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, "9000000000000000000"),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, "-12.5"),
        ({"items": {"dependentRequired": {}, "not": False, "if": {"const": 1}}}, "[{}]"),
        ({"unevaluatedProperties": True, "minContains": 2, "dependentSchemas": {}}, "[]"),
        ({"type": "string", "uniqueItems": True}, '"a"'),
        ({"const": {"uniqueItems": False}}, '{"uniqueItems":false}'),
        ({"properties": {"if": {"const": 1}}, "additionalProperties": False}, '{"if": 1}'),
    ],
)
def test_keywords_that_restrict_nothing_are_accepted(try_to_say, schema, text):
    assert try_to_say(text, {"json": schema}) == text


@pytest.mark.parametrize(
    "text", ["a<think>b", "a[INST]b", "a</s>b", "café", "\ufb01n", "a!b", "a}b"]
)
@pytest.mark.parametrize("kind", ["choice", "json"])
def test_fixed_text_is_written_whatever_tokens_resemble_it(try_to_say, text, kind):
    wanted = text if kind == "choice" else json.dumps(text, ensure_ascii=False)
    structure = {kind: [text] if kind == "choice" else {"const": text}}
    assert try_to_say(wanted, structure) == wanted


def test_a_choice_that_the_vocabulary_cannot_spell_is_refused():
    compiler = LLGuidanceCompiler(HuggingFaceModel(SMOLLM_135M).tokenizer())
    with pytest.raises(RequestError, match="cannot spell"):
        compiler.compile(StructuredOutputsParams(choice=["a\x04b"]), [2])


def test_a_choice_with_a_bad_word_is_never_begun(try_to_say):
    assert try_to_say("maybe", {"choice": ["maybe", "no"]}, bad_words=["be"]) == "no"


def test_a_stop_counts_only_where_it_leaves_a_whole_match(llm, try_to_say):
    text = '{"a": "x;y"}'
    assert try_to_say(text, {"json_object": True}, stop=[";", "}"]) == text
    assert try_to_say(text, {"json_object": True}, stop_token_ids=encode(llm, ";")) == text
    lines = {"regex": r"(?s).{3,}\?.*"}
    assert try_to_say("€?\n€?\nc", lines, stop="\n") == "€?\n€?"
    assert try_to_say("a;bc?d;e", lines, stop_token_ids=encode(llm, ";")) == "a;bc?d"


@pytest.mark.parametrize("whole_tokens", [False, True])
def test_the_structure_follows_reasoning_however_its_tags_are_cut(llm, try_to_say, whole_tokens):
    text = "<think>a</think>no"
    tokens = encode(llm, text) if whole_tokens else [encode(llm, letter)[0] for letter in text]
    structure = {"choice": ["ok"], "reasoning_markers": ("<think>", "</think>")}
    assert try_to_say(tokens, structure).replace("\n", "") == "<think>a</think>ok"


def test_a_slow_grammar_holds_up_only_its_own_answers(llm, monkeypatch):
    go_on, advance = threading.Event(), LLGuidanceCompiler.advance
    ambiguous = {"grammar": "start: e\ne: e e | /[a-z ]/"}
    params = SamplingParams(
        n=16, seed=0, max_tokens=12, min_tokens=12, structured_outputs=ambiguous
    )
    expected = [answer.text for answer in llm.generate("Go", params)[0].outputs]

    def slowly(compiler, steps):
        text = llm.engine.tokenizer.decode([token for _, token in steps])
        assert text.isdigit() or go_on.wait(60)
        return advance(compiler, steps)

    monkeypatch.setattr(LLGuidanceCompiler, "advance", slowly)
    engine, texts = llm.engine, [""] * 16
    slow = engine.add(engine.prepare("Go", params))
    dropped = engine.add(engine.prepare("Go", params))
    try:
        for light in ({"ignore_eos": True}, {"structured_outputs": {"regex": "[0-9]{16}"}}):
            assert len(llm.generate("Hi", SamplingParams(**light))[0].outputs[0].token_ids) == 16
        assert engine.unfinished == 2
        engine.abort(dropped)
    finally:
        go_on.set()
    while engine.unfinished:
        for delta in engine.step():
            assert delta.request_id == slow
            texts[delta.index] += delta.text
    assert texts == expected and engine.stats().used_blocks == 0
