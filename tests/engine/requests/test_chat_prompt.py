"""What a conversation holds reaches the model, whatever its template mentions."""

import json

import pytest
from transformers import AutoTokenizer

from hexinfer import LLM
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.domain.chat.conversation import Conversation
from hexinfer.engine.requests.chat_template import ChatTemplate
from support.closed_tokenizer import ClosedTokenizer
from support.models import SMOLLM_135M

ASK = {"role": "user", "content": "Weather?"}
TOOL = {"type": "function", "function": {"name": "forecast", "description": "{{ 6 * 7 }}"}}
DOCUMENT = {"title": "Almanac", "text": "Rain in May"}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Drizzle"}
THOUGHT = {"role": "assistant", "content": "Wet.", "reasoning": "Clouds"}


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def calls(body):
    return "{% for c in m.tool_calls %}{{ c.function.name }}" + body + "{% endfor %}"


TURN = "[{{ m.role }}]{{ m.content }}"
TEMPLATES = {
    "plain": each(TURN),
    "two-roles": each("{% if m.role in ('user', 'assistant') %}" + TURN + "{% endif %}"),
    "alternating": each(
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('No') }}{% endif %}"
        + TURN
    ),
    "objects": each(TURN + calls("{{ c.function.arguments | tojson }}")),
    "items": each(
        TURN + calls("{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}")
    ),
    "joined": each(TURN + calls("{{ c.type + ':' + c.function.arguments }}")),
    "printed": each(TURN + calls("{{ c.function.arguments }}")),
    "null-content": each(
        "{% if m.content is none %}" + calls("{{ ':' + c.function.arguments }}")
        + "{% else %}" + TURN + "{% endif %}"
    ),
}  # fmt: skip


def called(arguments):
    call = {"id": "1", "function": {"name": "forecast", "arguments": arguments}}
    return {"role": "assistant", "content": "Looking.", "tool_calls": [call]}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, device="cpu", threads=1) as llm:
        yield llm


def prompt(llm, template, messages, **settings):
    return llm.engine.prepare_chat(messages, chat_template=template, **settings).text


@pytest.mark.parametrize("wrap", [lambda tokenizer: tokenizer, ClosedTokenizer])
@pytest.mark.parametrize(("name", "item"), [("tools", TOOL), ("documents", DOCUMENT)])
def test_smollm_is_told_of_tools_and_documents(wrap, name, item):
    tokenizer = wrap(HuggingFaceModel(SMOLLM_135M).tokenizer())
    variables = {name: [item], "add_generation_prompt": True}
    text = ChatTemplate(tokenizer).prompt(Conversation(messages=[ASK], variables=variables)).text
    assert text.count(json.dumps(item)) == 1
    assert text.endswith("Weather?<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', {"city": "Oslo"}, '{"city": "Oslo'])
def test_every_part_of_a_history_is_in_the_prompt_once(llm, template, arguments):
    history = [ASK, called(arguments), RESULT, THOUGHT, {"role": "user", "content": "Thanks"}]
    text = prompt(llm, TEMPLATES[template], history)
    parts = ["Weather?", "Looking.", "forecast", "Oslo", "Drizzle", "Clouds", "Wet.", "Thanks"]
    assert [text.count(part) for part in parts] == [1] * len(parts)
    assert parts == sorted(parts, key=text.index) and "'city'" not in text


@pytest.mark.parametrize("template", ["plain", "two-roles", "alternating"])
def test_tools_and_documents_find_a_place_in_any_template(llm, template):
    variables = {"documents": [DOCUMENT]}
    text = prompt(llm, TEMPLATES[template], [ASK], tools=[TOOL], chat_template_kwargs=variables)
    assert all(text.count(part) == 1 for part in (json.dumps(TOOL), "Rain in May", "Weather?"))


@pytest.mark.parametrize("role", ["system", "developer"])
def test_instructions_reach_a_template_that_passes_over_their_role(llm, role):
    messages = [{"role": role, "content": "Be brief."}, ASK]
    assert prompt(llm, TEMPLATES["two-roles"], messages) == "[user]Be brief.\n\nWeather?"


def test_a_template_that_reads_everything_renders_as_in_transformers(llm, tiny_model):
    template = "{{ tools | tojson }}{{ documents | tojson }}" + each(
        "{% if loop.last %}{{ m.reasoning_content }}{% endif %}"
        + TURN
        + calls("{{ c.function.arguments | tojson }}")
    )
    thought = THOUGHT | {"reasoning_content": "Clouds"}
    history = [ASK, thought, ASK, called({"city": "Oslo"}), RESULT, thought]
    expected = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        history, tools=[TOOL], documents=[DOCUMENT], chat_template=template, tokenize=False
    )
    history[-1], variables = THOUGHT, {"documents": [DOCUMENT]}
    assert prompt(llm, template, history, tools=[TOOL], chat_template_kwargs=variables) == expected
    assert expected.count("Clouds") == 1
