"""examples/family, as if pip had installed it."""

import os
import shutil
import tomllib
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "family"


def install_family(site, monkeypatch, **more):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    [(group, points)] = project["entry-points"].items()
    info = site / "hexinfer_olmo2-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: hexinfer-olmo2\nVersion: 1.0\n")
    lines = [f"{name} = {value}" for name, value in (points | more).items()]
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
    shutil.copy(EXAMPLE / "hexinfer_olmo2.py", site)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
