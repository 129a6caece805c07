"""Real disaggregated servers on loopback."""

import json
from pathlib import Path

from .server import reserved_port, starting, wait_until

FLAGS = (
    *("--device", "cpu", "--threads", 1, "--kv-cache-memory-bytes", "32MiB"),
    *("--served-model-name", "tiny"),
)


class Fleet:
    """Two prefill servers, two decode servers and a router. Any may be killed and started again."""

    def __init__(self, model, trigger, stack):
        self.trigger, self._model, self._stack = trigger, model, stack
        self._ports = [stack.enter_context(reserved_port()) for _ in range(6)]
        self.servers = [self._start(number) for number in range(4)]
        urls = [f"127.0.0.1:{port}" for port in self._ports]
        flags = ("--prefill", *urls[:2], "--decode", *urls[2:4])
        self.router = stack.enter_context(starting("route", *flags, key="secret"))

    @property
    def prefills(self):
        return self.servers[:2]

    @property
    def decodes(self):
        return self.servers[2:]

    def mend(self):
        for number, server in enumerate(self.servers):
            if server.process.poll() is not None:
                assert "Traceback" not in server.log
                self.servers[number] = self._start(number)
        wait_until(lambda: total(self.servers, "kv_transfer_peers") == 8)
        wait_until(lambda: json.loads(self.router.ask("/health")[1]) == {"prefill": 2, "decode": 2})

    def _start(self, number):
        kv_ports = self._ports[4:]
        if number < 2:
            own = ("--kv-role", "prefill", "--kv-port", kv_ports[number], "--kv-lease", 1000)
        else:
            own = ("--kv-role", "decode", "--kv-peers", *(f"127.0.0.1:{p}" for p in kv_ports))
        program = (Path(__file__).parent / "mortal_server.py", self.trigger(number))
        flags = (*FLAGS, *own, "--port", self._ports[number], "--api-key", "secret", "other")
        server = starting("serve", self._model, *flags, key="secret", program=("-P", *program))
        return self._stack.enter_context(server)


def total(servers, name):
    return sum(server.metric(f"vllm:{name}") for server in servers)
