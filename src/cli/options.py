"""The engine's options as flags, made from their one declaration."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import attrs
import typer

from ..domain import EngineOptions
from ..library.keywords import flag_type
from .flag import flag

ModelArgument = Annotated[
    str, typer.Argument(help="A hub name, a folder, a GGUF file or REPO:Q4_K_M.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
SystemFlag = Annotated[str | None, typer.Option(help="A system message for the conversation.")]

_TRANSFER_OPTIONS = (
    "kv_role",
    "kv_transfer_config",
    "kv_host",
    "kv_port",
    "kv_peers",
    "kv_secret",
    "kv_lease",
)
SERVER_OPTIONS = ("data_parallel_size", *_TRANSFER_OPTIONS)
_SERVER_COMMANDS = ("serve", "plan")


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `options: dict` parameter with a flag for each engine option."""
    omitted = () if command.__name__ in _SERVER_COMMANDS else SERVER_OPTIONS
    flags = [_flag(field) for field in attrs.fields(EngineOptions) if field.name not in omitted]
    return gathering(command, "options", flags)


def gathering(
    command: Callable[..., None], name: str, flags: list[inspect.Parameter]
) -> Callable[..., None]:
    """The command has `flags` in place of its parameter `name`, which gets them as a dict."""

    @functools.wraps(command)
    def with_flags(**arguments: object) -> None:
        gathered = {each.name: arguments.pop(each.name) for each in flags}
        command(**arguments, **{name: gathered})

    own = [p for p in inspect.signature(command).parameters.values() if p.name != name]
    with_flags.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in (*own, *flags)}
    return with_flags


def _flag(field: "attrs.Attribute[object]") -> inspect.Parameter:
    kind = flag_type(field)
    panel = "Disaggregation" if field.name in _TRANSFER_OPTIONS else "Engine options"

    def check(_: str, value: Any) -> Any:
        field.metadata["check"](field.name, value)
        return value

    option = flag(field.metadata["help"], read=check, rich_help_panel=panel)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if field.default == () else field.default,
        annotation=Annotated[kind | None, option],
    )
