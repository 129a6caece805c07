"""Two machines, as two network namespaces that share nothing but a veth pair."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hexinfer import LLM
from support.fleet import FLAGS
from support.kv_transfer import greedy
from support.models import random_prompt
from support.server import PATIENCE, starting, wait_until

PREFILL_HOST, DECODE_HOST = "192.0.2.1", "192.0.2.2"
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
CLIENT = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
connection.request("POST" if sys.argv[3] else "GET", sys.argv[2], sys.argv[3] or None)
print(connection.getresponse().read().decode())
"""


class Machine:
    """It lasts as long as a process that waits for its input to end."""

    def __init__(self, stack, *unshare):
        command = [*unshare, "sh", "-c", "echo ready; exec cat"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        if not holder.stdout.readline():
            pytest.skip(f"The kernel refuses a namespace: {holder.stderr.read()}")
        self.pid = str(holder.pid)
        self.inside = ("nsenter", "--target", self.pid, "--user", "--net", "--preserve-credentials")

    def run(self, *command):
        done = subprocess.run(
            [*self.inside, *map(str, command)], capture_output=True, text=True, timeout=PATIENCE
        )
        if "Unknown device type" in done.stderr:
            pytest.skip("The kernel has no veth driver.")
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ask(self, server, path, body=""):
        return self.run(sys.executable, "-IS", "-c", CLIENT, server.port, path, body)


@pytest.fixture
def machines():
    assert IP, "Install iproute2."
    with contextlib.ExitStack() as stack:
        first = Machine(stack, "unshare", "--map-root-user", "--net")
        second = Machine(stack, *first.inside, "unshare", "--net")
        first.run(IP, *f"link add name kv type veth peer name kv netns {second.pid}".split())
        for machine, host in ((first, PREFILL_HOST), (second, DECODE_HOST)):
            machine.run(IP, "address", "add", f"{host}/24", "dev", "kv")
            for device in ("lo", "kv"):
                machine.run(IP, "link", "set", device, "up")
        yield first, second


def test_two_machines_pair_and_outlast_a_cut_cable_and_a_killed_rank(machines, long_model):
    far, near = machines
    prefill_flags = ("--host", PREFILL_HOST, "--port", 8100, "--kv-role", "prefill", "-tp", 2)
    prefill_flags += ("--kv-host", PREFILL_HOST, "--kv-peers", DECODE_HOST)
    decode_flags = ("--port", 8200, "--kv-role", "decode", "--kv-peers", PREFILL_HOST)
    prefill_flags += ("--kv-secret", "shared")
    by_variable = (*near.inside, "env", "HEXINFER_KV_SECRET=shared\n")
    router_flags = ("--prefill", f"{PREFILL_HOST}:8100", "--decode", "127.0.0.1:8200")
    with (
        starting("serve", long_model, *FLAGS, *prefill_flags, prefix=far.inside) as prefill,
        starting("serve", long_model, *FLAGS, *decode_flags, prefix=by_variable) as decode,
        starting("route", *router_flags, prefix=near.inside) as router,
        LLM(long_model, device="cpu", threads=1, max_model_len=128) as llm,
    ):

        def transferred(seed):
            prompt = random_prompt(50, seed)
            body = {"prompt": prompt["prompt_token_ids"], "temperature": 0, "max_tokens": 8}
            body |= {"ignore_eos": True, "return_token_ids": True}
            answer = json.loads(near.ask(router, "/v1/completions", json.dumps(body)))
            expected = llm.generate(prompt, greedy(8))[0].outputs[0].token_ids
            assert answer["choices"][0]["token_ids"] == expected
            return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert prefill.kv_address == f"{PREFILL_HOST}:14579"
        wait_until(lambda: re.search(r"kv_transfer_peers\S+ 1", near.ask(decode, "/metrics")))
        wait_until(lambda: json.loads(near.ask(router, "/health")) == {"prefill": 1, "decode": 1})
        assert transferred(0) == 49

        far.run(IP, "link", "set", "kv", "down")
        assert transferred(1) == 0
        far.run(IP, "link", "set", "kv", "up")
        seeds = iter(range(2, 10_000))
        wait_until(lambda: transferred(next(seeds)) == 49)

        pid = prefill.process.pid
        [worker] = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        os.kill(int(worker), signal.SIGKILL)
        assert transferred(next(seeds)) == 0
        for server in (router, decode, prefill):
            server.process.terminate()
            assert server.process.wait(PATIENCE) == 0, server.log
