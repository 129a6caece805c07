"""What the ports promise to those who type-check against them."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from hexinfer import ports

SOURCE = Path(__file__).parents[2] / "src"


@pytest.mark.parametrize("package", ["ports", "domain"])
def test_no_any_crosses_a_port(package):
    """`mypy --strict` forbids the implicit kinds: a missing annotation and a bare generic."""
    for path in (SOURCE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            for field in ("id", "attr", "name"):
                assert getattr(node, field, None) != "Any", f"{path.name}:{node.lineno}"
            for field in ("annotation", "returns"):
                text = ast.unparse(getattr(node, field, None) or ast.Constant(None))
                assert "Any" not in text and "Callable[..." not in text, f"{path.name}: {text}"


@pytest.mark.parametrize("name", ["domain", "ports", "testing", "wiring", "models", "engine"])
def test_each_public_module_lists_what_it_exports(name):
    module = importlib.import_module(f"hexinfer.{name}")
    assert module.__all__ and all(hasattr(module, export) for export in module.__all__)


def test_every_built_in_adapter_is_for_these_ports_and_loads_with_no_torch():
    code = (
        "import sys; from hexinfer.wiring.discovery import installed_plugins\n"
        "print({plugin.load().ports_version for plugin in installed_plugins() if plugin.trusted})\n"
        "print({'torch', 'triton'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert output.splitlines() == [str({ports.PORTS_VERSION}), "set()"]
