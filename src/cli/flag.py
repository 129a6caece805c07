"""A flag that checks its own value, so that all the bad ones can be reported at once."""

from collections.abc import Callable
from typing import Any

import typer

from ..domain.checks import one_of, real_number
from ..domain.units import parse_bytes


def flag(
    description: str,
    *names: str,
    read: Callable[[str, Any], object] | None = None,
    **settings: Any,
) -> Any:
    """`read` takes the flag's name and value, and gives what the command gets, or refuses."""

    def callback(param: typer.CallbackParam, value: Any) -> object:
        if value is None:
            return () if param.multiple else None  # older typers take a list's length
        return read(param.opts[0], value) if read else value

    return typer.Option(*names, help=description, callback=callback, **settings)


def choice(*choices: str) -> Callable[[str, str], str]:
    return lambda name, value: value and one_of(name, value, choices)


def seconds(name: str, value: float) -> float:
    return real_number(name, value, 0, above=True)


def size(name: str, text: str) -> str:
    parse_bytes(name, text)
    return text


def json_flag(description: str, read: Any, **settings: Any) -> Any:
    """The command gets what `read` makes of the text."""
    return flag(description, read=read, parser=str, metavar="JSON", **settings)
