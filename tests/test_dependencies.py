import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {"markdown_it_py": "markdown_it", "pillow": "PIL", "PyYAML": "yaml"}
IMPORT = re.compile(
    r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?:$|  #))", re.M
)


def test_every_package_that_the_source_imports_is_declared_with_a_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    declared = {
        requirement.partition(">=")[0].replace("-", "_")
        for group in (project["dependencies"], *extras)
        for requirement in group
    }
    sources = (path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    imported = {"".join(names) for source in sources for names in IMPORT.findall(source)}
    assert {"torch", "starlette"} <= imported
    declared = {MODULES.get(package, package) for package in declared}
    assert imported - sys.stdlib_module_names <= declared
