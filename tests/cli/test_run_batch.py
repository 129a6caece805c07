"""`run-batch`, on a tiny model. `LLM` is the oracle for what each line should get."""

import fcntl
import json
import signal
import subprocess
import sys
import time
import tracemalloc

import pytest
from typer.testing import CliRunner

from hexinfer import LLM, SamplingParams
from hexinfer.cli import app
from hexinfer.engine import Engine
from hexinfer.server.batch.ledger import open_ledger
from support.pooling import TEXTS, TinyPooler

SMALL = ["--max-num-seqs", "8", "--kv-cache-memory-bytes", "4MiB", "--threads", "1"]
GREEDY = {"temperature": 0, "max_tokens": 3}


def completion(custom_id, prompt="Hello", **body):
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions"}
    return json.dumps(request | {"body": {"prompt": prompt, **GREEDY, **body}}, ensure_ascii=False)


class Batch:
    def __init__(self, model, folder):
        self.model, self.input, self.output = model, folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.input.write_text("".join(f"{line}\n" for line in lines))

    @property
    def arguments(self):
        files = ["-i", self.input, "-o", self.output]
        return [*map(str, ["run-batch", *files, "--model", self.model]), *SMALL]

    def run(self, *flags):
        return CliRunner().invoke(app, [*self.arguments, *flags])

    def finish(self, *flags):
        done = self.run(*flags)
        assert done.exit_code == 0, done.exception
        return self.results()

    def results(self):
        results = map(json.loads, self.output.read_bytes().splitlines())
        return sorted(results, key=lambda result: result["source"]["line"])


@pytest.fixture
def batch(tiny_model, tmp_path):
    return Batch(tiny_model, tmp_path)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, kv_cache_memory_bytes="4MiB", threads=1) as llm:
        yield llm


def texts(results):
    return [result["response"]["body"]["choices"][0]["text"] for result in results]


def expected(llm, prompts):
    return [each.outputs[0].text for each in llm.generate(prompts, SamplingParams(**GREEDY))]


def test_results_are_what_openais_client_reads_and_the_library_gives(batch, llm):
    from openai.types.chat import ChatCompletion

    messages = [{"role": "user", "content": "Hi"}]
    body = {"model": "other-name", "messages": messages, "stream": True, **GREEDY}
    chat = {"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": body}
    batch.write([completion("a"), json.dumps(chat)])
    first, second = batch.finish("--served-model-name", "other-name")
    assert [(each["custom_id"], each["error"]) for each in (first, second)] == [
        ("a", None),
        ("b", None),
    ]
    assert texts([first]) == expected(llm, ["Hello"])
    [choice] = ChatCompletion.model_validate(second["response"]["body"]).choices
    [answer] = llm.chat(messages, SamplingParams(**GREEDY))
    assert choice.message.content == answer.outputs[0].content


def test_an_embedding_model_embeds_and_reranks_and_refuses_to_generate(tmp_path):
    batch = Batch(TinyPooler(tmp_path / "bert", "bert").folder, tmp_path)
    bodies = {
        "/v1/embeddings": {"input": TEXTS * 100},  # an answer of several chunks
        "/v1/rerank": {"query": TEXTS[1], "documents": TEXTS, "top_n": 1},
    }
    lines = (json.dumps({"custom_id": url, "url": url, "body": bodies[url]}) for url in bodies)
    batch.write([*lines, completion("c")])
    results = batch.finish("--max-body-bytes", "64KiB")
    embedded, ranked, _ = (result["response"]["body"] for result in results)
    with LLM(batch.model, threads=1) as llm:
        rows = [each.outputs.embedding for each in llm.embed(TEXTS)]
    assert [each["embedding"] for each in embedded["data"]] == rows * 100
    assert [each["index"] for each in ranked["results"]] == [1]
    assert "/v1/embeddings" in results[2]["error"]["message"]
    assert batch.finish("--max-body-bytes", "64KiB") == results


def test_a_bad_line_gets_an_error_with_its_number_and_the_rest_run(batch):
    lines = {
        completion("a").encode(): None,
        b'{"custom_id": "cut': "not valid JSON",
        completion("a", "again").encode(): "Line 1 has the custom_id 'a' too",
        completion(None).encode(): "needs a custom_id",
        b"[]": "must be an object",
        b"[" * 1500: "nests too deep",
        completion("latin", "é").encode("latin-1"): "not UTF-8",
        b'{"custom_id": "u", "url": "/v1/images", "body": {}}': "url must be one of",
        b'{"custom_id": "b", "url": "/v1/completions"}': "body must be",
        completion("cold", temperature=-1).encode(): "temperature",
        completion("gpt", model="gpt-4o").encode(): "--served-model-name",
        completion("long", "x" * 600).encode(): "max_model_len",
        completion("huge", "x" * 9000).encode(): "--max-body-bytes",
        completion("z").encode(): None,
    }
    batch.input.write_bytes(b"\n".join(lines))
    results = batch.finish("--max-body-bytes", "2KiB")
    for number, (result, cause) in enumerate(zip(results, lines.values(), strict=True), 1):
        if cause is None:
            assert (result["error"], result["response"]["status_code"]) == (None, 200)
        else:
            assert result["error"]["line"] == number
            assert result["error"]["message"].startswith(f"Line {number}: ")
            assert cause in result["error"]["message"]
    assert [result["custom_id"] for result in results].count("a") == 1


def test_a_file_that_is_not_json_lines_is_refused_before_anything_is_written(batch):
    request = json.loads(completion("a"))
    for text, cure in {
        json.dumps([request]): "jq -c '.[]'",
        json.dumps([request], indent=2): "jq -c '.[]'",
        json.dumps(request, indent=2): "jq -c '.'",
        "\ufeff\r\n": "is empty",
    }.items():
        batch.input.write_text(text)
        assert cure in str(batch.run().exception)
        assert not batch.output.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_results(batch, llm, encoding):
    prompts = ["café", "one\u2028line"]
    text = "\r\n \r\n".join(completion(prompt, prompt) for prompt in prompts)
    batch.input.write_bytes(text.encode(encoding))
    results = batch.finish()
    assert [(each["custom_id"], each["source"]["line"]) for each in results] == [
        (prompts[0], 1),
        (prompts[1], 3),
    ]
    assert texts(results) == expected(llm, prompts)


@pytest.mark.parametrize("cut", [3, 80, -1], ids=["at its start", "in the middle", "at its end"])
def test_a_run_goes_on_from_a_torn_result_and_repeats_nothing(batch, cut):
    batch.write([completion("a"), completion("a"), completion("b"), completion("c")])
    batch.finish()
    by_line = {
        json.loads(s)["source"]["line"]: s for s in batch.output.read_bytes().splitlines(True)
    }
    # The duplicate has its error already, and the line that owns the id has nothing.
    kept = by_line[2] + by_line[4]
    batch.output.write_bytes(kept + by_line[3][:cut])
    results = batch.finish()
    assert batch.output.read_bytes().startswith(kept + by_line[3] * (cut == -1))
    assert [each["custom_id"] for each in results] == ["a", None, "b", "c"]


def test_a_file_that_is_not_this_batchs_own_is_never_changed(batch, model_copy):
    def refused(cause):
        before = batch.input.read_bytes(), batch.output.read_bytes()
        assert cause in str(batch.run().exception)
        assert (batch.input.read_bytes(), batch.output.read_bytes()) == before

    batch.write([completion("a"), completion("b")])
    batch.finish()
    with batch.output.open("ab") as file:
        file.write(b'{"id":"batch_req_3')
        fcntl.flock(file, fcntl.LOCK_EX)
        refused("Another run is writing")
    batch.write([completion("a"), completion("b", "Another prompt")])
    refused("answers another line 2")
    batch.write([completion("a")])
    refused("does not have")
    batch.model = model_copy
    refused("has the results of the model")
    for foreign in (b"my notes", b'{"id":"batch_req_1","custom_id":"a"}'):
        batch.output.write_bytes(foreign)
        refused("something other than a result")
    batch.output.unlink()
    batch.output.hardlink_to(batch.input)
    refused("is the input itself")


def test_an_engine_that_fails_leaves_its_lines_for_the_next_run(batch, monkeypatch):
    batch.write([completion("a"), completion("b")])
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "_step", lambda *_: 1 / 0)
        assert "The engine has failed" in str(batch.run().exception)
    assert [each["error"] for each in batch.finish()] == [None, None]


def test_memory_does_not_grow_with_the_file(batch):
    batch.write(completion(f"{n:0500}") for n in range(4000))
    tracemalloc.start()
    with open_ledger(batch.input, batch.output, "model", 1000) as ledger:
        assert sum(1 for _ in ledger.pending()) == 4000
        _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < batch.input.stat().st_size / 10


@pytest.mark.slow
def test_ten_thousand_lines_that_are_killed_twice_get_one_result_each(batch, llm):
    prompts = [f"{n % 100}" for n in range(10_000)]
    batch.write(completion(f"request-{n}", prompt) for n, prompt in enumerate(prompts))
    batch.output.touch()
    command = [sys.executable, "-m", "hexinfer", *batch.arguments]
    kept = b""
    for stop, after in ((signal.SIGKILL, 2000), (signal.SIGINT, 4000), (signal.SIGKILL, 7000)):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while batch.output.read_bytes().count(b"\n") < after:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.1)
            process.send_signal(stop)
            said = process.communicate(timeout=60)[1]
        assert process.returncode == (130 if stop == signal.SIGINT else -stop), said
        assert "Traceback" not in said
        written = batch.output.read_bytes()
        assert written.startswith(kept)
        assert written.count(b"\n") < len(prompts)
        kept = written[: written.rindex(b"\n")]
    results = batch.finish()
    assert batch.output.read_bytes().startswith(kept)
    assert [each["custom_id"] for each in results] == [f"request-{n}" for n in range(10_000)]
    assert texts(results) == expected(llm, prompts[:100]) * 100
