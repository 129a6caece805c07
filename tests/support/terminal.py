"""A command on a pseudo-terminal, as a user at a keyboard works it."""

import contextlib
import os
import re

import pexpect

ENTER, ALT_ENTER, UP, LEFT, TAB = "\r", "\x1b\r", "\x1b[A", "\x1b[D", "\t"
CTRL_C, CTRL_D = "\x03", "\x04"
# The line editor turns bracketed paste on when it starts to read.
_READING = "\x1b[?2004h"
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[ ]?[A-Za-z]")


class Terminal:
    def __init__(self, process):
        self.process = process

    def wait_for(self, text):
        """Returns what came before it, as it was written."""
        self.process.expect_exact(text)
        return self.process.before

    def ready(self):
        return _ESCAPES.sub("", self.wait_for(_READING))

    def press(self, *keys):
        """Returns what is shown until the next prompt."""
        self.process.send("".join(keys))
        return self.ready()

    def enter(self, *keys):
        return self.press(*keys, ENTER)


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


@contextlib.contextmanager
def on_terminal(command, folder):
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    program, *arguments = map(str, command)
    with pexpect.spawn(
        program, arguments, cwd=folder, env=environment, encoding="utf-8", timeout=60
    ) as process:
        yield Terminal(process)
