"""Every command reads its flags as vLLM's parser does."""

import re
from collections.abc import Collection
from typing import Any

from typer.core import TyperCommand, TyperOption

_SHORT_FLAGS = {"-tp": "--tensor-parallel-size", "-q": "--quantization"}
_COUNT_FLAGS = ("--max-model-len", "--max-num-batched-tokens")
_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_LIST_FLAGS = ("--served-model-name", "--api-key", "--kv-peers", "--prefill", "--decode")
# They ask for what is so anyway. In particular, no code from a checkpoint ever runs.
_IDLE_FLAGS = (
    "--trust-remote-code",
    "--no-trust-remote-code",
    "--enable-chunked-prefill",
    "--enable-prompt-tokens-details",
    "--disable-log-requests",
    "--no-enable-log-requests",
    "--disable-log-stats",
)


class RespellingCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if isinstance(each, TyperOption)]
        valued = {name for option in options if not option.is_flag for name in option.opts}
        return super().parse_args(ctx, respell(args, valued, len(options) < len(self.params)))


def respell(arguments: list[str], valued: Collection[str], takes_model: bool) -> list[str]:
    """Rewrites underscores, `--model`, `8k` and lists. The `valued` flags take a value."""
    flags: list[str] = []
    operands: list[str] = []
    lists: list[tuple[str, list[str]]] = []
    bare, rest = operands, iter(arguments)
    for argument in rest:
        if argument == "--":
            operands += rest
        elif argument == "-" or not argument.startswith("-"):
            bare.append(argument)
        else:
            name, equals, attached = argument.partition("=")
            flag = _SHORT_FLAGS.get(name, name.replace("_", "-"))
            bare = operands
            if flag not in valued and flag != "--model":
                flags += [] if flag in _IDLE_FLAGS else [flag + equals + attached]
            elif (value := attached if equals else next(rest, None)) is None:
                return [*flags, flag]  # the parser says what is missing
            elif flag == "--model":
                operands.insert(0, value)
            elif flag in _LIST_FLAGS:
                bare = [value]
                lists.append((flag, bare))
            else:
                flags += [flag, _plain(flag, value)]
    # With no model elsewhere, it ends a list, if only one list is long enough to hold it.
    long_lists = [values for _, values in lists if len(values) > 1]
    if takes_model and not operands and len(long_lists) == 1:
        operands.append(long_lists[0].pop())
    flags += [word for flag, values in lists for value in values for word in (flag, value)]
    return [*flags, "--", *operands]


def _plain(flag: str, value: str) -> str:
    short = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM])", value) if flag in _COUNT_FLAGS else None
    return str(round(float(short[1]) * _MULTIPLES[short[2]])) if short else value
