"""Every command reads its flags as vLLM's parser does, and reports all the bad ones at once."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from ..domain import HexinferError
from .config_file import MODEL, Given, read_config
from .options import SERVER_OPTIONS

_CONFIG = "--config"
_SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
}
_COUNT_FLAGS = ("--max-model-len", "--max-num-batched-tokens")
_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_LIST_FLAGS = (
    "--served-model-name",
    "--lora-modules",
    "--api-key",
    "--kv-peers",
    "--allowed-media-domains",
    "--prefill",
    "--decode",
    "--replicas",
)
# Unless a command has them, they ask for what is so anyway. No code from a checkpoint ever runs.
_IDLE_FLAGS = (
    "--trust-remote-code",
    "--no-trust-remote-code",
    "--enable-auto-tool-choice",
    "--no-enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
    "--enable-log-requests",
    "--disable-log-requests",
    "--no-enable-log-requests",
    "--disable-log-stats",
)
_SERVER_FLAGS = [f"--{name.replace('_', '-')}" for name in SERVER_OPTIONS]
_Options = Mapping[str, TyperOption]


class RespellingCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = [each for each in self.params if isinstance(each, TyperOption)]
        options = {name: each for each in own for name in (*each.opts, *each.secondary_opts)}
        given, operands = _split(args, options)
        if any(flag == "--help" for flag, _ in given):
            return super().parse_args(ctx, ["--help"])
        if (
            given
            and given[-1][0] in options
            and not (given[-1][1] or options[given[-1][0]].is_flag)
        ):
            return super().parse_args(ctx, [given[-1][0]])  # the parser says what is missing
        faults: list[str] = []
        given = [*_from_files(given, options, faults), *given]
        if len(own) < len(self.params):
            operands = _with_model(given, operands)
            given = [each for each in given if each[0] != MODEL]
        given = [(f, v) for f, v in given if f in options or f not in _IDLE_FLAGS]
        given = [(flag, [_plain(flag, value) for value in values]) for flag, values in given]
        if faults := [*faults, *_faults(given, options, ctx)]:
            several = f"{len(faults)} flags are wrong:\n  " * (len(faults) > 1)
            raise HexinferError(several + "\n  ".join(faults))
        words = [f"{f}={value}" if values else f for f, values in given for value in values or [""]]
        return super().parse_args(ctx, [*words, "--", *operands])


def _split(arguments: list[str], options: _Options) -> tuple[list[Given], list[str]]:
    given: list[Given] = []
    operands: list[str] = []
    bare, rest = operands, iter(arguments)
    for argument in rest:
        if argument == "--":
            operands += rest
        elif argument == "-" or not argument.startswith("-"):
            bare.append(argument)
        else:
            name, equals, attached = argument.partition("=")
            flag, values = _SHORT_FLAGS.get(name, name.replace("_", "-")), [attached] * bool(equals)
            if flag in options and not flag.startswith("--"):
                flag = max(options[flag].opts, key=len)
            valued = flag == MODEL or (flag in options and not options[flag].is_flag)
            if valued and not equals and (value := next(rest, None)) is not None:
                values.append(value)
            given.append((flag, values))
            bare = values if flag in _LIST_FLAGS else operands
    return given, operands


def _from_files(given: list[Given], options: _Options, faults: list[str]) -> list[Given]:
    """A flag on the command line replaces the file's."""
    paths = [values[0] for flag, values in given if flag == _CONFIG and flag in options]
    typed = [options.get(flag, flag) for flag, _ in given]
    found = (each for path in paths for each in read_config(path, options, faults))
    return [(flag, values) for flag, values in found if options.get(flag, flag) not in typed]


def _with_model(given: list[Given], operands: list[str]) -> list[str]:
    """A file's model comes first among `given`, and stands back for one that is typed."""
    named = [value for flag, values in given if flag == MODEL for value in values]
    if named and not (operands and any(flag == _CONFIG for flag, _ in given)):
        return [*named, *operands]
    # With no model elsewhere, it ends a list, if only one list is long enough to hold it.
    long_lists = [values for flag, values in given if flag in _LIST_FLAGS and len(values) > 1]
    return [long_lists[0].pop()] if not operands and len(long_lists) == 1 else operands


def _faults(given: list[Given], options: _Options, ctx: Any) -> Iterator[str]:
    for flag, values in given:
        if flag in _SERVER_FLAGS and flag not in options:
            yield f"{flag} is only for `hexinfer serve` and `plan`. Leave it out here."
        elif (option := options.get(flag)) is None:
            close = difflib.get_close_matches(flag, options, n=1, cutoff=0.75)
            hint = f"Did you mean {close[0]}?" if close else "--help lists them."
            yield f"There is no flag {flag}. {hint}"
        elif option.is_flag and values:
            yield f"{flag} takes no value."
        elif values:
            try:
                option.process_value(ctx, values if option.multiple else values[-1])
            except typer.BadParameter as error:
                yield f"{flag}: {error.message}"
            except HexinferError as error:
                yield str(error)


def _plain(flag: str, value: str) -> str:
    short = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM])", value) if flag in _COUNT_FLAGS else None
    return str(round(float(short[1]) * _MULTIPLES[short[2]])) if short else value
