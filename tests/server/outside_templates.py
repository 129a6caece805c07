"""The families' own chat templates, which scripts/test-clients fetches and runs this file on."""

import functools
import os
from pathlib import Path

import attrs
import pytest

from hexinfer.domain.chat.conversation import Conversation, ToolChoice
from hexinfer.domain.chat.reply import Phase
from hexinfer.engine.requests.chat_template import ChatTemplate
from support.replies import EDIT, NOW, Speller, awkward_arguments, cuts, loaded, parse

# Each template's call format, the opening of its reasoning, and what ends a turn that calls.
WRITE_CALLS = {
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", None, "<|im_end|>"),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None, "<|im_end|>"),
    "Qwen-Qwen3-0.6B": ("hermes", "<think>", "<|im_end|>"),
    "ibm-granite-granite-4.0": ("hermes", None, "<|end_of_text|>"),
    "Qwen3-Coder": ("qwen3_xml", None, "<|im_end|>"),
    "Qwen3.5-4B": ("qwen3_xml", "<think>", "<|im_end|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3_json", None, "<|eot_id|>"),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3_json", None, "<|eot_id|>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None, "</s>"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral", None, "</s>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "[THINK]", "</s>"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek_v3", "<think>", "<\uff5cend"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v31", "<think>", "<\uff5cend"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek_v32", "<think>", "<\uff5cend"),
    "deepseek-ai-DeepSeek-V4": ("deepseek_v4", "<think>", "<\uff5cend"),
    "GLM-4.6": ("glm45", "<think>", "<|observation|>"),
    "GLM-4.7-Flash": ("glm45", "<think>", "<|observation|>"),
    "MiniMax-M1": ("minimax", None, "<end_of_sentence>"),
    "MiniMax-M2": ("minimax_m2", "<think>", "[e~["),
    "google-gemma-4-31B-it": ("gemma4", "<|channel>thought\n", "<|tool_response>"),
    "LFM2.5-8B-A1B": ("lfm2", "<think>", "<|im_end|>"),
    "openai-gpt-oss-120b": ("openai", "<|channel|>analysis<|message|>", "<|call|>"),
}
LEAVE_CALLS_TO_US = {
    "LFM2-8B-A1B": ("lfm2", None),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", None),
    "HuggingFaceTB-SmolLM3-3B": ("hermes", "<think>"),
    "google-gemma-2-2b-it": ("hermes", None),
    "microsoft-Phi-3.5-mini-instruct": ("hermes", None),
}
ALL = WRITE_CALLS | LEAVE_CALLS_TO_US
TOOLS = [{"type": "function", "function": function} for function in (EDIT, NOW)]
ASK = {"role": "user", "content": "Edit it."}


@functools.cache
def source(name):
    return (Path(os.environ["CHAT_TEMPLATES"]) / f"{name}.jinja").read_text()


@functools.cache
def template(name):
    return ChatTemplate(Speller().tokenizer, source(name))


def prompt(name, messages):
    variables = {"tools": TOOLS, "add_generation_prompt": True}
    choice = ToolChoice.read(TOOLS, "auto")
    return template(name).prompt(
        Conversation(messages=messages, variables=variables, choice=choice)
    )


def calling(calls, ids):
    listed = [
        {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}
        for identifier, (name, arguments) in zip(ids, calls, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


@pytest.mark.parametrize("name", ALL)
def test_the_format_is_recognised(name):
    form = template(name).format
    assert (form.calls.names[0], form.reasoning and form.reasoning.opening) == ALL[name][:2]


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_the_calls_that_a_template_writes_come_back_equal(name):
    """transformers renders them, so that nothing of ours stands on both sides."""
    from transformers.utils.chat_template_utils import render_jinja_template

    reply = attrs.evolve(prompt(name, [ASK]).reply, phase=Phase.ANSWER)
    form, speller = reply.format.calls, Speller(reply.format.spelling)
    cases = [[(EDIT["name"], arguments)] for arguments in awkward_arguments(form)]
    cases += [[("now", {})]] if form.bare else [[*cases[0], ("now", {}), *cases[2]]]
    for calls in cases:
        messages = [ASK, calling(calls, ["abcdefgh1", "abcdefgh2", "abcdefgh3"])]
        tools = [
            TOOLS[0],
            {"type": "function", "function": NOW | {"parameters": EDIT["parameters"]}},
        ]
        (text,), _ = render_jinja_template(
            [messages], tools=tools, chat_template=source(name), bos_token="<s>", eos_token="</s>"
        )
        text = text.rpartition(ASK["content"])[2]
        start = text.index(
            form.heads[0].partition("NAME")[0].replace("~", "") if form.bare else form.opening
        )
        text = text[start:].partition(WRITE_CALLS[name][2])[0]
        for pieces in (speller.bytewise(text), *cuts(text)):
            _, content, found = parse(reply, pieces)
            assert (content, loaded(found)) == ("", calls)
        # The grammar asks for quotes that cannot be mistaken where LFM2's and Gemma's could be.
        if not (form.names == ("lfm2",) or '<|"|> like' in text):
            assert speller.accepts(reply, text.strip())


@pytest.mark.parametrize("name", ALL)
def test_an_agents_conversation_reaches_the_model_whole(name):
    def said(role, content, **more):
        return {"role": role, "content": content, **more}

    calls = calling([("edit_file", '{"text": "Eel"}'), ("edit_file", {"text": "Fox"})], "12")
    messages = [
        said("system", "Ant"),
        said("developer", "Bee"),
        said("user", "Cat"),
        said("user", "Dog"),
        calls | {"reasoning": "Hm"},
        said("tool", "Gnu", tool_call_id="1"),
        said("tool", "Hen", tool_call_id="2"),
        said("developer", "Ibis"),
        said("user", "Jay"),
        said("assistant", "Koi"),
        said("system", "Lynx"),
        said("user", "Mole"),
    ]
    text = prompt(name, messages).text
    words = [
        "Ant",
        "Bee",
        "Cat",
        "Dog",
        "Eel",
        "Fox",
        "Gnu",
        "Hen",
        "Ibis",
        "Jay",
        "Koi",
        "Lynx",
        "Mole",
    ]
    assert [word for word in words if text.count(word) != 1] == []
    assert text.index("Koi") < text.index("Lynx") and EDIT["description"] in text
