"""A page's Python blocks run in order, as one program, on the real models that they name."""

import contextlib
import os
import re
import shlex
import subprocess
import sys

import pytest

from support.docs import PAGES, ROOT, blocks, page_name
from support.server import serving

DOCUMENTED_SERVER = "http://127.0.0.1:8000"
PATIENCE = 900


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=page_name)
def test_a_pages_python_runs(page, tmp_path):
    program, file = "\n".join(blocks(page, "python")), tmp_path / "test_page.py"
    # The guide to adapters has its reader install the example plugin.
    paths = filter(None, (os.environ.get("PYTHONPATH"), str(ROOT / "examples/plugin")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    runner = ["-m", "pytest", "-q"] if re.search(r"^class Test", program, re.M) else []
    with contextlib.ExitStack() as stack:
        if DOCUMENTED_SERVER in program:
            command = re.search(r"^hexinfer serve (.*)", "".join(blocks(page, "sh")), re.M)
            server = stack.enter_context(serving(*shlex.split(command[1], comments=True)))
            program = program.replace(DOCUMENTED_SERVER, server.url)
        file.write_text(program)
        subprocess.run(
            [sys.executable, *runner, file],
            cwd=tmp_path,
            env=environment,
            timeout=PATIENCE,
            check=True,
        )
