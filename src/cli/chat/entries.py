"""What the user enters: at a terminal with editing and history, or else a line at a time."""

import sys
from collections.abc import Collection, Iterator

from ..streaming import say
from ..text import decoded

FENCE = '"""'


def entries(commands: Collection[str]) -> Iterator[str]:
    """An entry that opens with the fence runs on until it is closed."""
    return _typed(commands) if sys.stdin.isatty() and sys.stdout.isatty() else _piped()


def unfenced(entry: str) -> str:
    fenced = entry.startswith(FENCE) and entry.endswith(FENCE)
    return entry[len(FENCE) : -len(FENCE)].strip("\n") if fenced else entry


def _is_open(entry: str) -> bool:
    before, fence, rest = entry.partition(FENCE)
    return bool(fence) and before.strip() in ("", "/system") and FENCE not in rest


def _piped() -> Iterator[str]:
    lines: list[str] = []
    for line in iter(sys.stdin.buffer.readline, b""):
        lines.append(decoded(line).rstrip("\r\n"))
        if FENCE in lines[-1] if len(lines) > 1 else not _is_open(lines[0]):
            yield "\n".join(lines).strip()
            lines = []
    if lines:
        yield "\n".join(lines).strip()


def _typed(commands: Collection[str]) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import (
        NestedCompleter,
        PathCompleter,
        WordCompleter,
        merge_completers,
    )
    from prompt_toolkit.filters import has_focus
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    keys = KeyBindings()

    @keys.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter", filter=has_focus("DEFAULT_BUFFER"))
    def _send(event: KeyPressEvent) -> None:
        if _is_open(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    names = WordCompleter([*commands], sentence=True)
    paths = NestedCompleter(dict.fromkeys(commands, PathCompleter(expanduser=True)))
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=keys,
        completer=merge_completers([names, paths], deduplicate=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        enable_suspend=True,
    )
    while True:
        try:
            entry = session.prompt()
        except KeyboardInterrupt:
            say("/exit or Ctrl-D leaves.")
        except EOFError:
            return
        else:
            yield entry.strip()
