"""vLLM's `EngineArgs`: a model and its keywords, as one value."""

import argparse
import dataclasses
import os
from typing import TYPE_CHECKING, Any, Self, Unpack

import attrs

from ..domain import EngineOptions, HexinferError
from .keywords import EngineKeywords, flag_type
from .vllm_keywords import read_options

_DEFAULTS = dict.fromkeys(sorted(EngineKeywords.__optional_keys__)) | {
    field.name: field.default for field in attrs.fields(EngineOptions)
}

if TYPE_CHECKING:

    @dataclasses.dataclass
    class _Fields:
        model: str | os.PathLike[str]

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: object) -> None: ...

else:
    _Fields = dataclasses.make_dataclass(
        "_Fields",
        [(n, Any, dataclasses.field(repr=n != "kv_secret")) for n in ("model", *_DEFAULTS)],
    )


class EngineArgs(_Fields):
    """A dataclass with a field for each keyword, so that `LLM(**asdict(args))` works."""

    def __init__(self, model: str | os.PathLike[str], **keywords: Unpack[EngineKeywords]) -> None:
        read_options(keywords)
        given = {name: value for name, value in keywords.items() if name in _DEFAULTS}
        vars(self).update(model=model, **_DEFAULTS | given)

    @property
    def options(self) -> EngineOptions:
        """Checked again, since fields may have been set."""
        return read_options({name: value for name, value in vars(self).items() if name != "model"})

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds `--model`, and a flag for each option."""
        group = parser.add_argument_group("engine options")
        group.add_argument("--model", help="A hub name, a folder or a GGUF file.")
        group.add_argument("--trust-remote-code", action="store_true", help="Ignored.")
        for field in attrs.fields(EngineOptions):
            flags = dict.fromkeys((f"--{field.name.replace('_', '-')}", f"--{field.name}"))
            kind = flag_type(field)
            reading: dict[str, Any] = {"type": kind}
            if kind is bool:
                reading = {"action": argparse.BooleanOptionalAction}
            elif kind == list[str]:
                reading = {"nargs": "+"}
            meaning = field.metadata["help"].replace("%", "%%")
            group.add_argument(*flags, default=field.default, help=meaning, **reading)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the engine's flags, and leaves a script's own."""
        if getattr(args, "model", None) is None:
            raise HexinferError("There is no default model. Give --model.")
        return cls(args.model, **{k: v for k, v in vars(args).items() if k in _DEFAULTS})
