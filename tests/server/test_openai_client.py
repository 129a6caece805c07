"""The official client gets from a real server what the library gives."""

import json
import re

import attrs
import openai
import pytest
from pydantic import BaseModel, Field

from hexinfer import SamplingParams

# The client marks the completions route so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

HELLO = [{"role": "user", "content": "Héllo {{ 7 * 7 }}"}]
NO_THINKING = {"258": -100}
SETTINGS = [
    {"temperature": 0},
    {"seed": 5, "n": 3},
    {"seed": 6, "temperature": 1.3, "top_p": 0.9, "top_k": -1, "min_p": 0.01},
    {"seed": 7, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"seed": 8, "allowed_token_ids": [64, 65, 66], "stop": ["cab"], "bad_words": ["bb"]},
    {"seed": 8, "allowed_token_ids": [64, 65], "stop": "ba", "include_stop_str_in_output": True},
    {"seed": 9, "allowed_token_ids": [64, 65], "stop_token_ids": [65], "min_tokens": 5},
    {"temperature": 0, "logit_bias": {257: 100}, "ignore_eos": True, "skip_special_tokens": False},
]


def suggested(library, **settings):
    return attrs.evolve(library.engine.default_params, **settings)


def summary(outputs):
    return [(each.text, each.token_ids, each.finish_reason) for each in outputs]


def gathered(responses, text_of):
    answers = {}
    for choice in (choice for response in responses for choice in response.choices):
        text, tokens, finish = answers.get(choice.index, ("", [], None))
        assert finish is None
        answers[choice.index] = (
            text + (text_of(choice) or ""),
            tokens + choice.token_ids,
            choice.finish_reason,
        )
    return [answers[index] for index in range(len(answers))]


def chat(client, stream=False, messages=HELLO, **fields):
    result = client.chat.completions.create(
        model="tiny", messages=messages, stream=stream, extra_body=fields
    )
    return list(result) if stream else result


def complete(client, prompt, stream=False, **fields):
    result = client.completions.create(
        model="alias", prompt=prompt, stream=stream, extra_body=fields
    )
    return list(result) if stream else result


@pytest.mark.parametrize("settings", SETTINGS)
def test_chat_gives_the_librarys_tokens(client, library, settings):
    expected = library.chat(HELLO, suggested(library, max_tokens=40, **settings))[0]
    fields = {"max_completion_tokens": 40, "return_token_ids": True, **settings}
    whole = chat(client, **fields)
    chunks = chat(client, True, stream_options={"include_usage": True}, **fields)
    assert gathered([whole], lambda choice: choice.message.content) == summary(expected.outputs)
    assert gathered(chunks, lambda choice: choice.delta.content) == summary(expected.outputs)
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == expected.prompt_token_ids
    assert whole.choices[0].message.role == chunks[0].choices[0].delta.role == "assistant"
    assert not chunks[-1].choices and len({chunk.id for chunk in chunks}) == 1
    for usage in (whole.usage, chunks[-1].usage):
        assert usage.prompt_tokens == len(expected.prompt_token_ids)
        assert usage.completion_tokens == sum(len(each.token_ids) for each in expected.outputs)
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


@pytest.mark.parametrize("prompt", ["Once", [5, 6], ["Once", "Twice"], [[5, 6], [7]]])
@pytest.mark.parametrize("stream", [False, True])
def test_completions_give_the_librarys_tokens(client, library, prompt, stream):
    listed = [prompt] if prompt in ("Once", [5, 6]) else prompt
    prompts = [each if isinstance(each, str) else {"prompt_token_ids": each} for each in listed]
    expected = library.generate(prompts, suggested(library, n=2, seed=1), use_tqdm=False)
    result = complete(client, prompt, stream, n=2, seed=1, return_token_ids=True)
    assert gathered(result if stream else [result], lambda choice: choice.text) == summary(
        output for each in expected for output in each.outputs
    )


def test_the_generation_config_supplies_the_defaults(client, library):
    def tokens(**settings):
        return library.generate("a", SamplingParams(seed=2, **settings))[0].outputs[0].token_ids

    served = complete(client, "a", seed=2, return_token_ids=True).choices[0].token_ids
    assert served == tokens(temperature=0.7, top_k=30) != tokens()


def test_chat_logprobs_are_the_librarys(client, library):
    expected = library.chat(HELLO, suggested(library, seed=3, max_tokens=30, logprobs=3))
    (answer,) = expected[0].outputs
    fields = {"seed": 3, "max_tokens": 30, "logprobs": True, "top_logprobs": 3}
    entries = chat(client, **fields).choices[0].logprobs.content
    chunks = chat(client, True, **fields)
    assert entries == [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    for entry, token, step in zip(entries, answer.token_ids, answer.logprobs, strict=True):
        assert entry.logprob == step[token].logprob
        likeliest = sorted((score.logprob for score in step.values()), reverse=True)[:3]
        assert [other.logprob for other in entry.top_logprobs] == likeliest


def test_the_bytes_of_logprobs_rebuild_split_characters(client):
    fields = {"logprobs": True, "guided_choice": ["é€🙂"]}
    fields["chat_template_kwargs"] = {"opening": "<think></think>"}
    entries = chat(client, **fields).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é€🙂"


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt_for_every_choice(client, library, stream):
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=1, prompt_logprobs=1)
    (expected,) = library.generate("abc", params)
    tokens = expected.prompt_token_ids + expected.outputs[0].token_ids
    steps = expected.prompt_logprobs + expected.outputs[0].logprobs
    result = complete(
        client, "abc", stream, echo=True, logprobs=1, max_tokens=1, temperature=0, n=2
    )
    choices = [chunk.choices[0] for chunk in result] if stream else result.choices
    assert len(choices) == 2
    for choice in choices:
        assert choice.text == "abc" + expected.outputs[0].text
        assert choice.logprobs.tokens[:4] == ["<s>", "a", "b", "c"]
        assert choice.logprobs.text_offset == [0, 0, 1, 2, 3]
        scores = [step and step[token].logprob for token, step in zip(tokens, steps, strict=True)]
        assert choice.logprobs.token_logprobs == scores
        assert max(choice.logprobs.top_logprobs[-1].values()) == scores[-1]


@pytest.mark.parametrize(
    ("prompt", "offsets"),
    [
        ("hi", [0, 0, 1]),
        ("<s>hi", [0, 3, 4]),
        ("é</s>a", [0, 0, 0, 1, 5]),
        ([256, 64, 65], [0, 3, 4]),
    ],
)
def test_echoed_offsets_point_into_the_text(client, prompt, offsets):
    choice = complete(client, prompt, echo=True, logprobs=0, max_tokens=0).choices[0]
    assert choice.logprobs.text_offset == offsets


@pytest.mark.parametrize(("skip", "offsets"), [(True, [0, 0, 0]), (False, [0, 3, 6])])
def test_a_hidden_token_in_an_answer_has_no_width(client, skip, offsets):
    fields = {"allowed_token_ids": [256], "skip_special_tokens": skip, "max_tokens": 3}
    chunks = complete(client, "a", True, logprobs=0, **fields)
    assert [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset] == offsets


def test_scalars_are_read_as_loosely_as_in_vllm(client):
    loose = {"max_tokens": 4.0, "top_k": 40.0, "temperature": "0.9", "seed": "1", "n": "1"}
    exact = {"max_tokens": 4, "top_k": 40, "temperature": 0.9, "seed": 1}
    assert chat(client, logprobs=0, **loose).choices == chat(client, **exact).choices
    (choice,) = complete(client, "a", logprobs=False, prompt_logprobs=False, **loose).choices
    assert [choice] == complete(client, "a", **exact).choices and choice.logprobs is None


def test_json_mode_honours_a_schema(client):
    form = {"type": "json_object", "schema": {"const": {"a": 1}}}
    text = complete(client, "a", seed=0, max_tokens=200, response_format=form).choices[0].text
    assert json.loads(text) == {"a": 1}


def test_echo_may_ask_for_no_new_token(client):
    result = complete(client, "ab" * 200, echo=True, logprobs=0, max_tokens=0)
    assert result.choices[0].text == "ab" * 200 and result.usage.completion_tokens == 0
    assert len(result.choices[0].logprobs.tokens) == 401


def test_chat_can_continue_and_echo_its_last_message(client, library):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    params = SamplingParams(temperature=0, max_tokens=5)
    text = library.chat(messages, params, continue_final_message=True)[0].outputs[0].text
    fields = {"continue_final_message": True, "echo": True, "temperature": 0, "max_tokens": 5}
    assert chat(client, messages=messages, **fields).choices[0].message.content == "Well" + text


def test_content_parts_read_as_text_and_are_never_a_template(client, library):
    parts = [{"role": "user", "content": [{"type": "text", "text": HELLO[0]["content"]}]}]
    ids = chat(client, messages=parts, max_tokens=1, return_token_ids=True).prompt_token_ids
    assert library.engine.tokenizer.decode(ids) == "<s>[user]Héllo {{ 7 * 7 }}</s>[assistant]"


def test_a_prompt_can_be_cut_to_its_last_tokens(client):
    result = complete(client, [1, 2, 3, 4], truncate_prompt_tokens=2, return_token_ids=True)
    assert result.choices[0].prompt_token_ids == [3, 4]


def test_continuous_usage_counts_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(client, "a", True, max_tokens=3, ignore_eos=True, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]


def test_harmless_fields_and_nulls_are_accepted(client):
    fields = {"user": "u", "store": False, "metadata": {}, "best_of": 1, "stop": None, "n": None}
    assert chat(client, max_tokens=1, invented=[1], **fields).usage.completion_tokens == 1


def test_the_client_parses_an_answer_into_its_class(client):
    class Point(BaseModel):
        x: int = Field(ge=0, le=99)
        known: bool

    result = client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Point, seed=0, logit_bias=NO_THINKING
    )
    assert isinstance(result.choices[0].message.parsed, Point)


def test_json_mode_regex_and_choice_are_enforced(client):
    def text(**fields):
        return complete(client, "a", seed=0, max_tokens=200, **fields).choices[0].text

    closing = {"92": 100}  # "}"
    assert json.loads(text(response_format={"type": "json_object"}, logit_bias=closing)) == {}
    assert re.fullmatch(r"\d{4}", text(structured_outputs={"regex": r"\d{4}"}))
    assert text(guided_choice=["red", "green"]) in ("red", "green")


def test_models_are_listed_under_their_served_names(client):
    assert [model.id for model in client.models.list()] == ["tiny", "alias"]
    assert client.models.retrieve("alias").max_model_len == 131_072
    with pytest.raises(openai.NotFoundError, match="tiny, alias"):
        client.completions.create(model="other", prompt="a")


def test_tokenize_and_detokenize_agree_with_the_library(server, library):
    def ask(path, **body):
        return json.loads(server.ask(path, body)[1])

    text = ask("/tokenize", prompt="a é", return_token_strs=True)
    assert text["tokens"] == list(library.engine.prepare("a é").token_ids)
    assert (text["count"], text["token_strs"][:3]) == (5, ["<s>", "a", "Ġ"])
    assert ask("/detokenize", tokens=text["tokens"]) == {"prompt": "<s>a é"}
    conversation = ask("/tokenize", messages=HELLO)["tokens"]
    assert conversation == list(library.engine.prepare_chat(HELLO).token_ids)


def test_metrics_follow_a_request(server, client):
    expected = {
        "prompt_tokens_total": 41,
        "generation_tokens_total": 5,
        "request_success_total": 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 4,
        "time_per_output_token_seconds_count": 4,
        "request_time_per_output_token_seconds_count": 1,
        "request_queue_time_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
        "prefix_cache_queries_total": 41,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
    }

    def read():
        return {name: server.metric(f"vllm:{name}", 'model_name="tiny"') for name in expected}

    complete(client, "m" * 40)
    before = read()
    usage = complete(client, "m" * 40, max_tokens=5, ignore_eos=True).usage
    assert {name: value - before[name] for name, value in read().items()} == expected
    assert usage.prompt_tokens_details.cached_tokens == 32
    queue, first = (
        server.metric(f"vllm:{name}_seconds_sum")
        for name in ("request_queue_time", "time_to_first_token")
    )
    assert 0 < queue < first
