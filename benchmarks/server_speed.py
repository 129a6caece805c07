"""The server's throughput at 16 streams beside the library's, in turns, on one machine.

    python benchmarks/server_speed.py

The client shares the machine, so it only gathers bytes while the clock runs.
"""

import argparse
import contextlib
import json
import random
import re
import selectors
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from hexinfer import LLM, SamplingParams

STREAMS, PROMPT, ANSWER = 16, 8, 64
SAMPLING = {"temperature": 0, "max_tokens": ANSWER, "ignore_eos": True}
_Prompts = list[list[int]]


@contextlib.contextmanager
def server_port(model: str, options: dict[str, object]) -> Iterator[int]:
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "hexinfer", "serve", model, "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if address := re.match(r"Listening on .*:(\d+)", line):
                    yield int(address[1])
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("The server did not start.")
        finally:
            process.terminate()


def through_library(llm: LLM, prompts: _Prompts) -> tuple[float, list[str]]:
    listed = [{"prompt_token_ids": prompt} for prompt in prompts]
    start = time.perf_counter()
    outputs = llm.generate(listed, SamplingParams(**SAMPLING), use_tqdm=False)
    return time.perf_counter() - start, [output.outputs[0].text for output in outputs]


def through_server(port: int, prompts: _Prompts) -> tuple[float, list[str]]:
    replies = [bytearray() for _ in prompts]
    start = time.perf_counter()
    with selectors.DefaultSelector() as selector:
        for prompt, reply in zip(prompts, replies, strict=True):
            body = json.dumps({"prompt": prompt, "stream": True, **SAMPLING})
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(
                "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
                f"{body}".encode()
            )
            selector.register(connection, selectors.EVENT_READ, reply)
        while selector.get_map():
            for key, _ in selector.select(60) or sys.exit("The server has stalled."):
                if received := key.fileobj.recv(1 << 16):
                    key.data.extend(received)
                else:
                    selector.unregister(key.fileobj).fileobj.close()
    seconds = time.perf_counter() - start
    streams = [map(json.loads, re.findall(rb"data: (\{.*)", reply)) for reply in replies]
    return seconds, ["".join(event["choices"][0]["text"] for event in each) for each in streams]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    options = {
        "quantization": "w8a8",
        "threads": arguments.threads,
        "kv_cache_memory_bytes": "1GiB",
    }
    draw, rates = random.Random(0), []
    with server_port(arguments.model, options) as port, LLM(arguments.model, **options) as llm:
        ids = range(llm.plan.model.vocab_size)
        for _ in range(1 + arguments.rounds):
            prompts = [draw.choices(ids, k=PROMPT) for _ in range(STREAMS)]
            served, direct = through_server(port, prompts), through_library(llm, prompts)
            if llm.plan.platform.host_memory and served[1] != direct[1]:
                sys.exit("The server's text differs from the library's.")
            rates.append([STREAMS * ANSWER / seconds for seconds, _ in (served, direct)])
    del rates[0]  # the warm-up
    ratios = sorted(server / library for server, library in rates)
    server, library = (statistics.median(side) for side in zip(*rates, strict=True))
    print("| streams | server, tokens/s | library, tokens/s | median ratio (range) |")
    print("|---|---|---|---|")
    spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"| {STREAMS} | {server:.0f} | {library:.0f} | {spread} |")


if __name__ == "__main__":
    main()
