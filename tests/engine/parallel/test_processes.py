"""Ranks as real processes: local workers, and torchrun's."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hexinfer import LLM, HexinferError, SamplingParams
from support.example_family import install_family
from support.models import SMOLLM_135M, random_prompt, save_byte_tokenizer, save_tiny_model
from support.processes import SOON, assert_all_end, status, workers_of
from support.server import PATIENCE, serving, wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


def listening_addresses(pid):
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            held.add(str(descriptor.readlink()))
    tables = [
        path for name in ("tcp", "tcp6") if (path := Path(f"/proc/{pid}/net/{name}")).exists()
    ]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held}


def answer(llm, prompt="The capital of France is"):
    [found] = llm.generate(prompt, GREEDY)[0].outputs
    return found.token_ids, found.logprobs


def test_smollm_at_size_3_gives_size_1s_tokens_and_logprobs():
    options = {"dtype": "float32", "threads": 1, "max_model_len": 64}
    with LLM(SMOLLM_135M, **options) as llm:
        expected = answer(llm)
    with LLM(SMOLLM_135M, tensor_parallel_size=3, **options) as llm:
        workers = workers_of(os.getpid())
        assert answer(llm) == expected
        assert "Paris" in llm.engine.tokenizer.decode(expected[0])
    assert len(workers) == 2
    assert not any(map(status, workers))


def test_workers_keep_to_loopback_sleep_when_idle_and_end_with_a_dropped_engine(tiny_model):
    llm = LLM(tiny_model, tensor_parallel_size=2, threads=1)
    [worker] = workers_of(os.getpid())
    with LLM(tiny_model, threads=1) as alone:
        assert answer(llm) == answer(alone)
    assert listening_addresses(worker) == listening_addresses(os.getpid()) == {"0100007F"}
    before = sum(map(int, status(worker)[11:13]))
    time.sleep(1)
    assert sum(map(int, status(worker)[11:13])) - before < os.sysconf("SC_CLK_TCK") / 4
    del llm
    assert status(worker) is None


def test_a_killed_rank_fails_open_and_later_requests_and_ends_the_others(tiny_model):
    with LLM(tiny_model, tensor_parallel_size=2, pipeline_parallel_size=2, threads=1) as llm:
        workers = workers_of(os.getpid())
        with LLM(tiny_model, threads=1) as alone:
            assert answer(llm) == answer(alone)
        stream = llm.stream("Go on", GREEDY.replace(max_tokens=400))
        next(stream)
        os.kill(workers[1], signal.SIGKILL)
        killed = time.monotonic()
        with pytest.raises(HexinferError, match="Rank 2 of 4 has gone"):
            list(stream)
        with pytest.raises(HexinferError, match="Rank 2 of 4 has gone"):
            answer(llm)
        assert time.monotonic() - killed < SOON
        assert_all_end(workers)


def test_an_idle_server_reports_a_killed_rank(tiny_model):
    body = {"model": str(tiny_model), "prompt": "Hi", "max_tokens": 2}
    with serving(tiny_model, "-tp", 2, "--threads", 1) as server:
        assert server.ask("/v1/completions", body)[0] == 200
        [worker] = workers_of(server.process.pid)
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: server.ask("/health")[0] == 503)
        assert server.ask("/v1/completions", body)[0] == 503
        server.process.terminate()
        server.process.wait(SOON)
        assert "Rank 1 of 2 has gone" in server.log


QUICK_BEATS = """
import runpy
from hexinfer.adapters.distributed import heartbeat
assert heartbeat.BEAT_SECONDS * (heartbeat.MISSED_BEATS + 2) < 30
heartbeat.MISSED_BEATS = 3
runpy.run_module("hexinfer", run_name="__main__")
"""


def test_a_frozen_rank_fails_open_requests_and_health_by_name(tiny_model):
    body = {"model": str(tiny_model), "prompt": "Hi", "max_tokens": 2}
    with serving(tiny_model, "-tp", 2, "--threads", 1, program=("-c", QUICK_BEATS)) as server:
        [worker] = workers_of(server.process.pid)
        os.kill(worker, signal.SIGSTOP)
        try:
            with contextlib.closing(
                server.send("/v1/completions", body | {"stream": True})
            ) as sent:
                code, text = server.ask("/v1/completions", body)
                assert code == 503
                for said in (text, sent.getresponse().read().decode(), server.ask("/health")[1]):
                    assert "Rank 1 of 2 has stopped answering" in said
            assert server.ask("/health")[0] == 503
            assert_all_end([worker])
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGCONT)
        server.process.terminate()
        server.process.wait(SOON)


# It has no `if __name__` guard, and forks a child that keeps every pipe and socket open.
UNGUARDED = """
import os, sys, time
from hexinfer import LLM, SamplingParams
llm = LLM(sys.argv[1], tensor_parallel_size=2, threads=1)
try:
    print("ready", flush=True)
    time.sleep(600)
except KeyboardInterrupt:
    [result] = llm.generate("Hi", SamplingParams(max_tokens=3, ignore_eos=True))
    print(len(result.outputs[0].token_ids))
if os.fork():
    print("forked", flush=True)
time.sleep(600)
"""


def test_workers_ignore_ctrl_c_and_end_with_a_killed_parent(tiny_model, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    with subprocess.Popen(
        [sys.executable, script, tiny_model],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        try:
            assert parent.stdout.readline() == "ready\n"
            [worker] = workers_of(parent.pid)
            os.killpg(parent.pid, signal.SIGINT)
            assert [parent.stdout.readline() for _ in range(2)] == ["3\n", "forked\n"]
            parent.kill()
            assert_all_end([worker])
        finally:
            os.killpg(parent.pid, signal.SIGKILL)


def test_a_worker_that_cannot_start_is_reported(tiny_model, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(HexinferError, match="Rank 1 ended with status 1"):
        LLM(tiny_model, tensor_parallel_size=2)


def test_two_torchruns_serve_one_command(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
    flags = ["Hello", "-pp", "2", "--threads", "1", "--max-tokens", "8", "--json"]
    command = ["-m", "hexinfer", "generate", tiny_model, *flags]
    machines = [
        subprocess.Popen(
            [sys.executable, *launch.split(), "--node-rank", node, *command], stdout=subprocess.PIPE
        )
        for node in "01"
    ]
    try:
        printed = [machine.communicate(timeout=PATIENCE)[0] for machine in machines]
    finally:
        for machine in machines:
            machine.terminate()
    assert [machine.returncode for machine in machines] == [0, 0]
    assert printed[1] == b""
    with LLM(tiny_model, threads=1) as llm:
        assert json.loads(printed[0])["token_ids"] == list(answer(llm, "Hello")[0])


def test_a_server_and_its_workers_find_an_installed_family(tmp_path, monkeypatch):
    install_family(tmp_path / "site", monkeypatch)
    folder, prompt = save_tiny_model(tmp_path / "model", "olmo2"), random_prompt(9)
    save_byte_tokenizer(folder)
    with LLM(folder) as llm:
        expected = llm.generate(prompt, GREEDY)[0].outputs[0].text
    with serving(folder, "--tensor-parallel-size", "2") as server:
        found = server.client().completions.create(
            model=str(folder),
            prompt=prompt["prompt_token_ids"],
            temperature=0,
            max_tokens=8,
            extra_body={"ignore_eos": True},
        )
    assert found.choices[0].text == expected
