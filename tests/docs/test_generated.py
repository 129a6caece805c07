import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("script", "page"),
    [
        ("scripts/write-support-table", "docs/reference/support.md"),
        ("scripts/draw-speed-chart", "docs/reference/speed.svg"),
    ],
)
def test_a_generated_page_is_current(script, page):
    current = subprocess.check_output([sys.executable, ROOT / script], text=True)
    assert (ROOT / page).read_text() == current, f"Run: .venv/bin/python {script} >{page}"
