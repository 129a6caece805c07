"""Run by scripts/test-examples, with the Python that has the wheel, outside the checkout."""

import json
import os
import re
import sys
from pathlib import Path

import hexinfer
from hexinfer.server.settings import MARKDOWN_PATH
from support.gguf_files import llama, write_gguf
from support.server import serving

assert hexinfer.__file__.startswith(sys.prefix), hexinfer.__file__
model = write_gguf(Path("tiny-Q4_K_M.gguf"), *llama(("Q4_K", "Q6_K")))
os.environ["PATH"] = f"{sys.prefix}/bin"
del os.environ["PYTHONPATH"]

with serving(model, "--device", "cpu_x86") as server:
    status, page = server.ask("/")
    assert status == 200 and "<title>hexinfer" in page
    static = Path(__file__).parents[2] / "src/server/page/static"
    for file in set(static.rglob("*.*")) - {static / "index.html"}:
        assert server.ask(f"/page/{file.relative_to(static)}") == (200, file.read_text()), file
    assert "<strong>" in server.ask(MARKDOWN_PATH, {"text": "**a**"})[1]
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "ignore_eos": True}
    assert (
        json.loads(server.ask("/v1/chat/completions", body)[1])["usage"]["completion_tokens"] == 4
    )
    # A machine with no compiler has no OpenMP runtime of its own.
    maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    [runtime] = set(re.findall(r"\S*libgomp\S*", maps))
    assert "/torch/" in runtime, runtime
print("The wheel served the page and a GGUF file")
