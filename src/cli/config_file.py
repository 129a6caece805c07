"""`--config`: flags in a YAML file, as vLLM takes them."""

import difflib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from typer.core import TyperOption

from ..domain import HexinferError

if TYPE_CHECKING:
    import yaml

Given = tuple[str, list[str]]
"""A flag and its values."""
MODEL = "--model"
_NULL = "tag:yaml.org,2002:null"
_SWITCH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def read_config(
    path: str, options: Mapping[str, TyperOption], faults: list[str]
) -> Iterator[Given]:
    """A scalar is taken as it is typed, since YAML would read a key of 0123 as 83."""
    import yaml

    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except (OSError, RuntimeError, yaml.YAMLError) as error:
        # The error's own text would quote the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else error
        raise HexinferError(f"--config: cannot read {path} as YAML: {cause}.") from None
    if not isinstance(root, yaml.MappingNode | None):
        raise HexinferError(f"--config: {path} must have lines such as `port: 8000`.")
    seen = {"--config"}
    for key, node in root.value if root else ():
        flag = "--" + str(key.value).strip().lstrip("-").replace("_", "-").lower()
        try:
            if flag in seen:
                raise ValueError("is given twice")
            seen.add(flag)
            given = [] if node.tag == _NULL else list(_given(flag, node, options))
            if flag == "--api-key" and not given:  # the server would be open to all
                raise ValueError("is empty. Give a key, in quotes if it has a #, or drop the line")
            yield from given
        except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
            faults.append(f"{path}, line {key.start_mark.line + 1}: {flag[2:]} {error}.")


def _given(flag: str, node: "yaml.Node", options: Mapping[str, TyperOption]) -> Iterator[Given]:
    import yaml

    option, is_scalar = options.get(flag), isinstance(node, yaml.ScalarNode)
    switch = _SWITCH.get(node.value.strip().lower()) if is_scalar else None
    if switch is False and option is None and (negated := f"--no-{flag[2:]}") in options:
        yield negated, []
    elif option is None and flag != MODEL:
        # A feature that is missing here may be switched off. A misspelt one would stay on.
        if switch is not False or difflib.get_close_matches(flag, options, cutoff=0.9):
            yield flag, []
    elif option and option.is_flag:
        if switch is None:
            raise ValueError("must be true or false")
        opposite = option.secondary_opts if flag in option.opts else option.opts
        yield from [(flag, [])] if switch else [(name, []) for name in opposite]
    elif option and option.multiple:
        items = [node] if is_scalar else node.value
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise ValueError("must be a value or a list of values")
        yield from [(flag, [item.value for item in items])] * bool(items)
    else:
        yield flag, [node.value if is_scalar else json.dumps(yaml.safe_load(yaml.serialize(node)))]
