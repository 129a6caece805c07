import subprocess
import sys

from support.docs import ROOT


def test_the_generated_tables_are_current():
    subprocess.run([sys.executable, ROOT / "scripts/write-doc-tables", "--check"], check=True)


def test_the_speed_chart_is_current():
    script, chart = "scripts/draw-speed-chart", "docs/reference/speed.svg"
    current = subprocess.check_output([sys.executable, ROOT / script], text=True)
    assert (ROOT / chart).read_text() == current, f"Run: {script} >{chart}"
