"""Agent libraries and sampled calls against SmolLM2. scripts/test-clients runs this file."""

import itertools
import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
from tokenizers import Tokenizer

from support.clients import downloaded, run
from support.models import SMOLLM_135M, SMOLLM_360M
from support.server import serving, wait_until

FLAGS = "--served-model-name smollm --device cpu --threads 1 -q w8a8 --kv-cache-memory-bytes 512MiB"
LOOPS, SAMPLES, BATCH = 8, 200, 25
GUEST = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0}},
    "required": ["name"],
}
SCHEMAS = {
    "book_table": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "seats": {"type": "integer", "minimum": 1, "maximum": 8},
            "area": {"enum": ["inside", "terrace"]},
            "guests": {"type": "array", "items": GUEST},
        },
        "required": ["city", "seats"],
        "additionalProperties": False,
    },
    "get_weather": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "celsius": {"type": "boolean"}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


def test_each_client_completes_a_streamed_tool_loop_on_a_cached_prefix(tmp_path):
    greedy = ("--override-generation-config", '{"temperature": 0, "max_tokens": 100}')
    with serving(downloaded(SMOLLM_360M), *FLAGS.split(), *greedy) as server:
        program = Path(__file__).with_name("tool_loops.py")
        output = run(tmp_path, "python", program, server.url, "smollm")
        loops = [json.loads(line) for line in output.splitlines() if line.startswith('{"loop"')]
        print(*({**loop, "pieces": "".join(loop["pieces"])} for loop in loops), sep="\n")
        assert [loop["cities"] for loop in loops] == [["Paris"]] * LOOPS
        assert all(len(loop["pieces"]) > 1 and "12" in "".join(loop["pieces"]) for loop in loops)
        wait_until(lambda: server.log.count(" POST ") >= 2 * LOOPS)
        turns = re.findall(r"POST (\S+) 200 .* prompt=(\d+) cached=(\d+)", server.log)
    pairs = list(zip(turns[::2], turns[1::2], strict=True))
    print(*(f"{one[0]}: prompt {one[1]}, then {two[2]} cached" for one, two in pairs), sep="\n")
    assert len(pairs) == LOOPS and len({path for path, *_ in turns}) == 3
    assert all(int(later[2]) >= int(first[1]) for first, later in pairs)


def test_every_sampled_call_is_valid_or_says_that_it_was_cut_off():
    """Nothing is forced. The tokens tell how many calls began, so that a lost one shows."""
    folder = downloaded(SMOLLM_135M)
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tools = [
        {"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()
    ]
    ask = {"role": "user", "content": "Write a <tool_call> to book a table for two in Paris."}

    def sample(seed):
        fields = {"temperature": 1, "max_tokens": 64, "extra_body": {"return_token_ids": True}}
        (choice,) = client.chat.completions.create(
            model="smollm",
            messages=[ask],
            tools=tools,
            seed=seed,
            parallel_tool_calls=seed % 4 == 0,
            **fields,
        ).choices
        return choice, tokenizer.decode(choice.token_ids)

    with (
        serving(folder, *FLAGS.split()) as server,
        server.client() as client,
        ThreadPoolExecutor(BATCH) as pool,
    ):
        batches = (pool.map(sample, range(at, at + BATCH)) for at in range(0, 5 * SAMPLES, BATCH))
        answers = itertools.chain.from_iterable(batches)
        begun = list(itertools.islice((a for a in answers if "<tool_call>" in a[1]), SAMPLES))
        sent = server.metric("vllm:request_success_total")
    for choice, text in begun:
        calls = choice.message.tool_calls or []
        if choice.finish_reason == "length":
            assert len(choice.token_ids) == 64
            calls = calls[: text.count("}\n</tool_call>")]
        else:
            assert choice.finish_reason == "tool_calls" and len(calls) == text.count("<tool_call>")
        for call in calls:
            jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    print(Counter(choice.finish_reason for choice, _ in begun), f"of {sent:.0f} requests")
    assert len(begun) == SAMPLES and any(choice.finish_reason != "length" for choice, _ in begun)
