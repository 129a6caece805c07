"""5,000 short mixed requests from 64 clients, under a cache small enough to preempt."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.server import events, serving, wait_until

CLIENTS, WARM_UP, REQUESTS = 64, 1500, 5000
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MALFORMED = (
    b'{"prompt": "cut of',
    b"[" * 5000,
    {"prompt": "a", "temperature": -1},
    {"prompt": [1 << 40]},
    {"prompt": "\ud800"},
    {"prompt": "a" * 600},
    {"prompt": "a", "guided_regex": "("},
    {"prompt": "a", "n": 10**6},
)
EXTRAS = (
    {},
    {},
    {"n": 2},
    {"stop": ["e", "th"]},
    {"repetition_penalty": 1.2},
    {"prompt_logprobs": 1},
    {"structured_outputs": {"regex": "[a-z]{4,30}"}},
)


def greedy_request(draw):
    # A shared beginning, so that the prefix cache takes part.
    text = "Once upon a time, " * draw.randrange(3) + draw.randbytes(draw.randint(1, 12)).hex()
    body = {"temperature": 0, "max_tokens": draw.randint(1, 32), "return_token_ids": True}
    body |= draw.choice(EXTRAS)
    if draw.random() < 0.5:
        return TEXT, body | {"prompt": text}
    return CHAT, body | {"messages": [{"role": "user", "content": text}]}


def answers(server, path, body):
    status, text = server.ask(path, body)
    assert status == 200, text
    found = {}
    for reply in events(text) if body.get("stream") else [json.loads(text)]:
        for choice in reply["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            said, tokens = found.get(choice["index"], ("", []))
            said += choice.get("text") or message.get("content") or ""
            found[choice["index"]] = (said, tokens + choice["token_ids"])
    return found


def act(server, solos, number):
    draw = random.Random(number)
    path, body, solo = draw.choice(solos)
    body = body | {"stream": draw.random() < 0.5}
    if number % 10 == 0:
        assert server.ask(TEXT, draw.choice(MALFORMED))[0] == 400
        return "malformed"
    if number % 10 == 1:
        with closing(server.send(path, body | {"max_tokens": 300, "ignore_eos": True})) as sent:
            if body["stream"]:
                with sent.getresponse() as response:
                    assert response.status == 200 and response.readline()
        return "disconnected"
    if number % 10 == 2:
        assert answers(server, path, body | {"temperature": 1})
        return "sampled"
    assert answers(server, path, body) == solo
    return "greedy"


@pytest.mark.slow
def test_a_crowd_gets_solo_answers_and_leaves_nothing_behind(tiny_model):
    flags = ("--device", "cpu", "--threads", 1, "--kv-cache-memory-bytes", "768KiB")
    with serving(tiny_model, *flags) as server, ThreadPoolExecutor(CLIENTS) as clients:
        requests = [greedy_request(random.Random(seed)) for seed in range(200)]
        solos = [(*request, answers(server, *request)) for request in requests]
        kinds, memory = Counter(), []
        for numbers in (range(WARM_UP), range(WARM_UP, REQUESTS)):
            kinds.update(clients.map(lambda n: act(server, solos, n), numbers, timeout=600))
            wait_until(server.is_idle)
            memory.append(server.metric("process_resident_memory_bytes") / 2**20)
        preemptions = server.metric("vllm:num_preemptions_total")
        aborts = server.metric("vllm:request_success_total", "abort")
        print(f"{dict(kinds)}, {preemptions=}, {aborts=}, MiB: {memory}")
        assert kinds == {"greedy": 3500, "sampled": 500, "disconnected": 500, "malformed": 500}
        assert preemptions > 100 and aborts > 400
        assert memory[1] - memory[0] < 8
        assert server.metric("vllm:request_success_total", "error") == 0
        assert "Traceback" not in server.log
