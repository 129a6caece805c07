import json
import re
import subprocess
import sys

import pytest
from pydantic import BaseModel, ConfigDict, Field
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from hexinfer import LLM, RequestError, SamplingParams, StructuredOutputsParams
from hexinfer.adapters.shared.torch_device import TorchDevice
from support.models import oracle_logprobs, random_prompt


class Pet(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    name: str = Field(pattern="^[a-zé]{1,6}$")
    legs: int = Field(ge=0, le=8)


class Home(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    pets: list[Pet] = Field(min_length=1, max_length=2)
    garden: bool


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, device="cpu", threads=1) as llm:
        yield llm


def answers(llm, structure, **settings):
    settings = {"n": 6, "seed": 1, "max_tokens": 400} | settings
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**structure), **settings)
    return llm.generate("Go", params)[0].outputs


def token(llm, text):
    (only,) = llm.engine.tokenizer.encode(text, add_special_tokens=False)
    return only


@pytest.mark.parametrize("form", [dict, json.dumps])
def test_every_answer_fits_its_schema(llm, form):
    results = answers(llm, {"json": form(Home.model_json_schema())})
    assert {answer.finish_reason for answer in results} == {"stop"}
    assert len({Home.model_validate_json(answer.text).pets[0].name for answer in results}) > 1


def test_json_mode_gives_an_object(llm):
    closing = {token(llm, mark): 6 for mark in '"}]'}
    for answer in answers(llm, {"json_object": True}, logit_bias=closing):
        assert isinstance(json.loads(answer.text), dict)


def test_a_model_that_prefers_spaces_still_finishes(llm):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    spaces = {"logit_bias": {token(llm, " "): 100}, "n": 1}
    assert json.loads(answers(llm, {"json": schema}, **spaces)[0].text) == [1, 1]
    tight = {"json": schema, "disable_any_whitespace": True}
    assert answers(llm, tight, **spaces)[0].text == "[1, 1]"


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"\d{3}/[äö€]{2}"}, r"\d{3}/[äö€]{2}"),
        ({"regex": r"^a{1,3}$"}, "a{1,3}"),
        ({"regex": ""}, ""),
        ({"choice": ["yes", 'a "b"\n', "🙂", "a.*"]}, r'yes|a "b"\n|🙂|a\.\*'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "n=" [0-9] [0-9]?'}, r"n=\d\d?"),
    ],
)
def test_every_answer_matches(llm, structure, pattern):
    for answer in answers(llm, structure):
        assert re.fullmatch(pattern, answer.text) and answer.finish_reason == "stop"


def test_greedy_takes_the_likeliest_allowed_token(llm, tiny_model):
    (answer,) = answers(llm, {"regex": "[0-9]{8}"}, n=1, temperature=0)
    prompt = list(llm.engine.prepare("Go").token_ids)
    digits = [token(llm, digit) for digit in "0123456789"]
    scores = oracle_logprobs(tiny_model, prompt + answer.token_ids)[len(prompt) - 1 : -1]
    assert answer.token_ids == [digits[best] for best in scores[:, digits].argmax(-1)]


@pytest.mark.parametrize("settings", [{"min_tokens": 9}, {"ignore_eos": True}, {"max_tokens": 2}])
def test_a_complete_match_ends_the_answer(llm, settings):
    (answer,) = answers(llm, {"choice": ["ok"]}, n=1, **settings)
    assert (answer.text, answer.finish_reason) == ("ok", "stop")


def test_an_answer_cut_short_says_so(llm):
    (answer,) = answers(llm, {"choice": ["maybe"]}, n=1, max_tokens=2)
    assert (answer.text, answer.finish_reason) == ("ma", "length")


@pytest.mark.parametrize("ahead", [False, True])
def test_batching_preemption_and_running_ahead_change_nothing(llm, tiny_model, monkeypatch, ahead):
    kinds = [
        {"structured_outputs": {"regex": "([a-f][0-9]){20}"}, "prompt_logprobs": 0},
        {},
        {"allowed_token_ids": [5, 6, 7]},
        {"allowed_token_ids": [64, 65], "bad_words": ["aa"]},
    ]
    params = [SamplingParams(seed=3, max_tokens=40, **kind) for kind in kinds * 2]
    prompts = [random_prompt(9 + seed, seed) for seed in range(len(params))]
    alone = [llm.generate(*pair)[0].outputs[0].text for pair in zip(prompts, params, strict=True)]
    monkeypatch.setattr(TorchDevice, "asynchronous", ahead)
    with LLM(tiny_model, device="cpu", threads=1, kv_cache_memory_bytes="128KiB") as small:
        together = small.generate(prompts, params, use_tqdm=False)
        assert small.engine.stats().preemptions
    assert [output.outputs[0].text for output in together] == alone


def test_only_allowed_tokens_and_no_bad_word_appear(llm):
    letters = [token(llm, letter) for letter in "abc"]
    params = SamplingParams(seed=0, max_tokens=200, allowed_token_ids=letters, bad_words=["ab"])
    text = llm.generate("a", params)[0].outputs[0].text
    assert set(text) == set("abc") and "ab" not in text


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_the_grammar_starts_after_the_reasoning(model_copy, opening):
    path = str(model_copy / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_tokens([AddedToken("<think>"), AddedToken("</think>")])
    tokenizer.save(path)
    structure = {"regex": "[0-9]{3}", "reasoning_markers": (opening, "</think>")}
    with LLM(model_copy, device="cpu", threads=1) as llm:
        results = answers(llm, structure, logit_bias={258: 100, 259: 2})
    for answer in results:
        assert re.fullmatch(rf"(?s){opening}.*</think>\s*\d{{3}}", answer.text)
    assert max(len(answer.token_ids) for answer in results) > 8


def test_a_sentencepiece_vocabulary_is_read_with_its_spaces_and_bytes(model_copy):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", "▁", "a", "▁a"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(model_copy / "tokenizer.json"))
    with LLM(model_copy, device="cpu", threads=1) as llm:
        texts = {answer.text for answer in answers(llm, {"choice": ["a é a", " a€"]}, n=16)}
        assert llm.engine.tokenizer.fragment(0xC3) == b"\xc3"
    assert texts == {"a é a", " a€"}


def test_reasoning_markers_may_be_plain_text(llm):
    for answer in answers(llm, {"choice": ["yes"], "reasoning_markers": ("", "#")}, temperature=9):
        assert re.fullmatch(r"[^#]*(#\s*yes)?", answer.text)
        assert answer.text.endswith("yes") == (answer.finish_reason == "stop")


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "json_object and regex"),
        ({"regexp": "a"}, "Did you mean regex"),
        ({"choice": []}, "non-empty list"),
        ({"choice": "yes"}, "list of strings"),
        ({"choice": ["\ud800"]}, "cannot be enforced"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": [1]}, "must be an object"),
        ({"json": {"type": "text"}}, "Invalid type"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#"}}, "no text matches"),
        ({"json": {"title": "x" * 200_000}}, "the limit is 131072"),
        ({"regex": "("}, "unclosed group"),
        ({"grammar": "start: missing"}, "missing"),
    ],
)
def test_a_bad_structure_is_refused_before_it_is_queued(llm, structure, cause):
    with pytest.raises(RequestError, match=cause):
        llm.engine.prepare("Go", SamplingParams(structured_outputs=structure))


def test_a_long_chain_of_references_does_not_overflow_the_stack(llm):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(3500)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"3500": {"type": "null"}}}
    assert answers(llm, {"json": schema})[0].text == "null"


def test_filters_that_leave_no_token_fail_the_request_alone(llm):
    failed = answers(llm, {"choice": ["a"]}, bad_words=["a"])[0]
    assert failed.finish_reason == "error"
    assert "ruled out" in failed.stop_reason
    assert answers(llm, {"choice": ["a"]})[0].text == "a"


def test_plain_generation_imports_no_grammar_or_server_package(tiny_model):
    program = (
        "import sys, hexinfer.cli; assert 'torch' not in sys.modules;"
        f"hexinfer.LLM({str(tiny_model)!r}, threads=1).generate('a');"
        "print(*{'llguidance', 'fastapi', 'uvicorn', 'prometheus_client'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", program], text=True).strip()
