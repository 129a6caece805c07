import contextlib

import pytest
from tokenizers import AddedToken, Tokenizer

from hexinfer import LLM
from support.actor import Actor, save_tagged_model
from support.models import edit_json, save_byte_tokenizer, save_tiny_model
from support.server import hosting, serving, tiny_app

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or () %}<{{ tool.function.name }}>{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
)


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """It has room for answers that outlast any test, and `<think>` (258) and `</think>` (259)."""
    folder = save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=131_072)
    save_byte_tokenizer(folder, chat_template=TEMPLATE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken("<think>"), AddedToken("</think>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.7, top_k=30)
    return folder


@pytest.fixture(scope="session")
def tagged_model(tmp_path_factory):
    return save_tagged_model(tmp_path_factory.mktemp("tags"), 2048)


@pytest.fixture(scope="session")
def actor(tagged_model):
    with contextlib.closing(Actor(tagged_model)) as actor:
        yield actor


@pytest.fixture(scope="session")
def scripted(actor):
    """A server with no flags but its keys, whose model says what `actor` is told to."""
    with hosting(tiny_app(actor.engine, api_keys=["one", "two"])) as server:
        server.key = "one"
        yield server


@pytest.fixture(scope="session")
def library(long_model):
    with LLM(long_model, device="cpu", threads=1, kv_cache_memory_bytes="16MiB") as llm:
        yield llm


@pytest.fixture(scope="session")
def server(long_model):
    flags = (
        "--served-model-name tiny alias --trust-remote-code --enable-auto-tool-choice "
        "--tool-call-parser hermes --reasoning_parser=qwen3 -tp 1 --device cpu --threads 1 "
        "--kv-cache-memory-bytes 256MiB --max-num-seqs 8 --max-queue-length 8 "
        '--allowed-origins ["http://localhost:3000"]'
    )
    with serving(long_model, *flags.split(), key="secret") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def client(server):
    with server.client() as client:
        yield client
