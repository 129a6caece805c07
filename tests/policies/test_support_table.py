import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_support_page_matches_the_declarations():
    command = [sys.executable, ROOT / "scripts/write-support-table"]
    current = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert (ROOT / "docs/support.md").read_text() == current, (
        "Run: .venv/bin/python scripts/write-support-table >docs/support.md"
    )
