"""Prompt embeddings, two-way ranges and speculation, on a server that has them all on."""

import base64
import io
import json

import numpy as np
import pytest
import safetensors.torch
import torch

from hexinfer import LLM, SamplingParams
from support.server import events, serving

TEXT = "/v1/completions"
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
IDS = [5, 9, 200, 31, 7, 64]


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = "--enable-prompt-embeds --speculative-config ngram --device cpu --threads 1"
    with serving(tiny_model, *flags.split(), "--max-num-seqs", 4) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def library(tiny_model):
    with LLM(tiny_model, device="cpu", threads=1, enable_prompt_embeds=True) as llm:
        yield llm


def encoded(save, value):
    file = io.BytesIO()
    save(file, value)
    return base64.b64encode(file.getvalue()).decode()


def as_safetensors(file, tensors):
    file.write(safetensors.torch.save(tensors))


def complete(server, **body):
    status, text = server.ask(TEXT, GREEDY | {"return_token_ids": True} | body)
    assert status == 200, text
    return [choice["token_ids"] for choice in json.loads(text)["choices"]]


def test_a_tokens_own_embedding_gives_the_tokens_answer(server, tiny_model):
    table = safetensors.torch.load_file(tiny_model / "model.safetensors")
    rows = table["model.embed_tokens.weight"][IDS]
    files = [
        encoded(as_safetensors, {"any name": rows}),
        encoded(np.save, rows.numpy()),
        encoded(np.save, np.asfortranarray(rows.numpy())),
    ]
    assert complete(server, prompt="", prompt_embeds=files) == complete(server, prompt=IDS) * 3
    rows[:2] = 0
    mixed = {"prompt": IDS[:2] + [0] * 4, "prompt_is_token_ids": [True] * 2 + [False] * 4}
    embeds = encoded(np.save, rows.numpy())
    assert complete(server, prompt_embeds=embeds, **mixed) == complete(server, prompt=IDS)


def test_ranges_reach_the_engine(server, library):
    ranges = {"bidirectional_ranges": [[0, 5]]}
    [output] = library.generate({"prompt_token_ids": IDS, **ranges}, SamplingParams(**GREEDY))
    assert complete(server, prompt=IDS, **ranges) == [output.outputs[0].token_ids]
    assert complete(server, prompt=IDS) != [output.outputs[0].token_ids]


ROWS = encoded(np.save, np.zeros((2, 96), np.float32))
HUGE = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 96)}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt_embeds": encoded(lambda f, t: torch.save(t, f), torch.ones(2, 96))}, "is pickle"),
        ({"prompt_embeds": encoded(np.save, np.array([{}], object))}, "cannot be read"),
        ({"prompt_embeds": encoded(np.lib.format.write_array_header_1_0, HUGE)}, "cannot be read"),
        ({"prompt_embeds": encoded(as_safetensors, {})}, "cannot be read"),
        ({"prompt_embeds": encoded(np.save, np.zeros((2, 95), np.float32))}, "shape [2, 95]"),
        ({"prompt_embeds": encoded(np.save, np.zeros((2, 96), np.int8))}, "of floats"),
        ({"prompt_embeds": "é"}, "not base64"),
        ({"prompt_embeds": ROWS, "prompt": "a"}, "leave out prompt"),
        ({"prompt_embeds": ROWS, "truncate_prompt_tokens": 1}, "cannot cut"),
        ({"prompt": ["a", "b"], "bidirectional_ranges": [[0, 1]]}, "one prompt"),
        ({"prompt": [1], "prompt_is_token_ids": [True]}, "needs one prompt_embeds"),
        ({"prompt_embeds": ROWS, "prompt_is_token_ids": [True, False]}, "token ids in prompt"),
        ({"prompt": "a", "kv_transfer_params": {"do_remote_decode": True}}, "--kv-role"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_with_the_reason(server, fields, cause):
    status, text = server.ask(TEXT, fields)
    assert status == 400 and cause in text


def test_a_chat_takes_neither(server):
    chat = {"messages": [{"role": "user", "content": "a"}]}
    for fields in ({"prompt_embeds": ROWS}, {"bidirectional_ranges": [[0, 2]]}):
        status, text = server.ask("/v1/chat/completions", chat | fields)
        assert status == 400 and "not supported" in text


def test_accepted_guesses_stream_and_count_as_any_token(server, library):
    sampling = GREEDY | {"max_tokens": 40, "allowed_token_ids": [40, 41]}
    [output] = library.generate({"prompt_token_ids": IDS}, SamplingParams(**sampling))
    more = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": 0}
    *chunks, last = events(server.ask(TEXT, {"prompt": IDS} | sampling | more)[1])
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == output.outputs[0].text
    assert len(chunks) == last["usage"]["completion_tokens"] == 40
    drafted = server.metric("vllm:spec_decode_num_draft_tokens_total")
    assert 0 < server.metric("vllm:spec_decode_num_accepted_tokens_total") <= drafted
