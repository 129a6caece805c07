"""A GGUF file whose own template has a format, with no flag, in the library and each API."""

import contextlib
import json

import pytest

from hexinfer import LLM
from support.actor import Actor
from support.gguf_files import BYTE_TOKENS, llama, write_gguf
from support.logits import Ventriloquist
from support.server import hosting, tiny_app

TEMPLATE = (
    "{% for tool in tools or () %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SAID = (
    "<think>Hm</think>So<tool_call>\n<function=pin>\n<parameter=version>\n1.10\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)
SCHEMA = {"properties": {"version": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTION = {"name": "pin", "parameters": SCHEMA}
ASK = {"role": "user", "content": "Pin it."}
EXPECTED = ("Hm", "So", {"version": "1.10", "days": 3})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tags are control tokens, which the text of an answer would leave out."""
    metadata, tensors = llama()
    tokens = [*BYTE_TOKENS["tokenizer.ggml.tokens"][:256], "<think>", "</s>", "</think>", "ab"]
    metadata |= {
        "llama.context_length": 512,
        "tokenizer.chat_template": TEMPLATE,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.bos_token_id": 257,
    }
    return write_gguf(tmp_path_factory.mktemp("own") / "model.gguf", metadata, tensors)


def test_the_library_returns_the_parts_and_takes_them_back(model):
    speaker, tools = Ventriloquist(), [{"type": "function", "function": FUNCTION}]
    with LLM(model, adapters=[speaker], threads=1, kv_cache_memory_bytes="4MiB") as llm:

        def chat(**settings):
            speaker.script = llm.engine.tokenizer.encode(f"{SAID}</s>", add_special_tokens=False)
            return llm.chat([ASK], tools=tools, use_tqdm=False, **settings)[0]

        first = chat()
        (answer,) = first.outputs
        (call,) = answer.tool_calls
        assert (answer.reasoning, answer.content, json.loads(call.arguments)) == EXPECTED
        later = llm.engine.prepare_chat([ASK, answer.message], tools=tools)
        assert later.text.startswith(first.prompt + answer.text) and answer.text == SAID
        (plain,) = chat(tool_choice="none", reasoning_parser="none").outputs
        assert (plain.reasoning, plain.content, plain.tool_calls) == (None, SAID, [])


def test_each_api_returns_the_same_parts(model):
    with contextlib.closing(Actor(model)) as actor, hosting(tiny_app(actor.engine)) as server:

        def ask(path, **body):
            actor.will_say(SAID)
            return json.loads(server.ask(path, body)[1])

        chat = ask("/v1/chat/completions", messages=[ASK], tools=[{"function": FUNCTION}])
        response = ask("/v1/responses", input=[ASK], tools=[{"type": "function", **FUNCTION}])
        settings = {"max_tokens": 200, "thinking": {"type": "adaptive"}}
        tools = [{"name": "pin", "input_schema": SCHEMA}]
        message = ask("/v1/messages", messages=[ASK], tools=tools, **settings)
    said = chat["choices"][0]["message"]
    arguments = json.loads(said["tool_calls"][0]["function"]["arguments"])
    assert (said["reasoning"], said["content"], arguments) == EXPECTED
    *texts, call = response["output"]
    assert (*(t["content"][0]["text"] for t in texts), json.loads(call["arguments"])) == EXPECTED
    thought, text, use = message["content"]
    assert (thought["thinking"], text["text"], use["input"]) == EXPECTED
    assert len(set(actor.prompts)) == 1
