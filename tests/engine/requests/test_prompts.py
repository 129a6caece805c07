"""Tokenising, and chat templates beside transformers' `apply_chat_template`."""

import pytest
from tokenizers import Tokenizer, models, normalizers, processors
from transformers import AutoTokenizer

from hexinfer import LLM, RequestError, SamplingParams
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from support.models import SMOLLM_135M, edit_json

ONE = SamplingParams(max_tokens=1)
BOS = 256
TEMPLATE = """{{- bos_token }}
{% if tools is not none %}
    {% for tool in tools %}
        {{ tool | tojson }} {{ tool.function.parameters | tojson(indent=2) }}
    {% endfor %}
{% endif %}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'skipped' %}{% continue %}{% endif %}
    {% if message.role == 'banned' %}{{ raise_exception('That role is not allowed.') }}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {{ message.role }} {{ state.turns }}:
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
    {{- eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ strftime_now('%Y') | length }} {{ mood | default(1) }}{% endif %}
"""
TOOL = {
    "type": "function",
    "function": {"name": "météo", "description": "<b> & 'c'", "parameters": {"z": 1, "a": [None]}},
}
MESSAGES = [
    {"role": "system", "content": " Be {{ brief }}. "},
    {"role": "skipped", "content": "unseen"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"arguments": {"city": "Zürich"}}}],
    },
    {"role": "tool", "content": {"degrees": 2}},
    {"role": "user", "content": "Hi 🙂 "},
]


@pytest.mark.parametrize("stored_in", ["chat_template.jinja", "tokenizer_config.json"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": True, "tools": [TOOL], "mood": "glad"},
        {"add_generation_prompt": False, "continue_final_message": True},
    ],
    ids=["plain", "tools-and-variables", "continued"],
)
def test_a_chat_is_tokenised_as_transformers_does(model_copy, stored_in, arguments):
    if stored_in.endswith("jinja"):
        (model_copy / stored_in).write_text(TEMPLATE)
    else:
        edit_json(model_copy / stored_in, chat_template=TEMPLATE)
    oracle = AutoTokenizer.from_pretrained(model_copy)
    ours = {name: value for name, value in arguments.items() if name != "mood"}
    variables = {name: value for name, value in arguments.items() if name == "mood"}
    (result,) = LLM(model_copy, device="cpu").chat(
        MESSAGES, ONE, **ours, chat_template_kwargs=variables
    )
    assert result.prompt == oracle.apply_chat_template(MESSAGES, tokenize=False, **arguments)
    assert result.prompt_token_ids == oracle.apply_chat_template(
        MESSAGES, return_dict=False, **arguments
    )


def test_smollms_own_template_and_tokens_are_transformers():
    ours, oracle = (
        HuggingFaceModel(SMOLLM_135M).tokenizer(),
        AutoTokenizer.from_pretrained(SMOLLM_135M),
    )
    text = ours.render_chat(MESSAGES[-1:], template=None, variables={"add_generation_prompt": True})
    assert text == oracle.apply_chat_template(
        MESSAGES[-1:], tokenize=False, add_generation_prompt=True
    )
    assert ours.encode(text, add_special_tokens=True) == oracle.encode(text)


def test_a_named_template_for_tools_is_taken_when_there_are_tools(model_copy):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tooled"}]
    edit_json(model_copy / "tokenizer_config.json", chat_template=named)
    llm = LLM(model_copy, device="cpu")
    prompts = [llm.chat(MESSAGES, ONE, tools=tools)[0].prompt for tools in (None, [TOOL])]
    assert prompts == ["plain", "tooled"]


def test_the_start_token_is_there_exactly_once_on_every_path(tiny_model):
    llm = LLM(tiny_model, device="cpu")
    results = llm.chat([MESSAGES[-1:], MESSAGES[:1]], ONE)
    given = ["hi", "<s>hi", results[0].prompt, {"prompt_token_ids": [BOS, 4]}]
    for result in results + llm.generate(given, ONE):
        assert (result.prompt_token_ids[0], result.prompt_token_ids.count(BOS)) == (BOS, 1)


def test_truncation_and_padding_stored_in_a_tokenizer_are_ignored(model_copy):
    tokenizer = Tokenizer.from_file(str(model_copy / "tokenizer.json"))
    tokenizer.enable_truncation(512)
    tokenizer.enable_padding(length=512)
    tokenizer.save(str(model_copy / "tokenizer.json"))
    edit_json(model_copy / "config.json", max_position_embeddings=4096)
    results = LLM(model_copy, device="cpu").generate(["a" * 2999, "a"], ONE)
    assert [len(result.prompt_token_ids) for result in results] == [3000, 2]


@pytest.mark.parametrize(
    ("messages", "template", "cause"),
    [
        ([], None, "non-empty list"),
        ("hello", None, "non-empty list"),
        ([{"content": "a"}], None, "needs a role"),
        ([{"role": "user", "content": 3}], None, "must be text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "needs its image"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], None, "Only text and image"),
        ([{"role": "banned", "content": "a"}], TEMPLATE, "That role is not allowed"),
        (MESSAGES, "{% if %}", "does not compile"),
        (MESSAGES, "./template.jinja", "Jinja text itself"),
        (MESSAGES, "{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
    ids=lambda value: "",
)
def test_a_bad_conversation_is_refused(tiny_model, messages, template, cause):
    with pytest.raises(RequestError, match=cause):
        LLM(tiny_model, device="cpu").chat(messages, ONE, chat_template=template)


def test_a_model_with_no_template_or_no_tokenizer_says_so(model_copy):
    edit_json(model_copy / "tokenizer_config.json", drop=["chat_template"])
    with pytest.raises(RequestError, match="no chat template"):
        LLM(model_copy, device="cpu").chat(MESSAGES, ONE)
    (model_copy / "tokenizer.json").unlink()
    with pytest.raises(RequestError, match=r"no tokenizer\.json"):
        LLM(model_copy, device="cpu").generate("a", ONE)


def assert_encodes_as_transformers(folder, texts):
    ours, oracle = HuggingFaceModel(str(folder)).tokenizer(), AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(t, add_special_tokens=True) for t in texts] == list(
        map(oracle.encode, texts)
    )
    assert (ours.end_id, ours.vocabulary) == (oracle.eos_token_id, len(oracle))


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_a_tokenizer_of_llama_2s_generation_places_spaces_as_transformers_does(
    model_copy, settings
):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")]))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(model_copy / "tokenizer.json"))
    edit_json(model_copy / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)
    assert_encodes_as_transformers(model_copy, ["a b", " a", "b</s>a", "a</s> <s>b"])


def test_tokens_that_only_the_config_lists_are_added(model_copy):
    texts = {"256": "<s>", "257": "</s>", "258": "<think>", "259": "<|end|>"}
    listed = {n: {"content": text, "special": text != "<think>"} for n, text in texts.items()}
    edit_json(
        model_copy / "tokenizer_config.json", added_tokens_decoder=listed, eos_token="<|end|>"
    )
    assert_encodes_as_transformers(model_copy, ["<think>a<|end|>"])


def test_the_older_map_of_special_tokens_is_read(model_copy):
    (model_copy / "special_tokens_map.json").write_text('{"eos_token": "<s>"}')
    assert_encodes_as_transformers(model_copy, ["a"])
