"""The loop of a terminal chat, and its slash commands."""

import contextlib
import difflib
import re
import signal
from collections.abc import Callable, Iterator

from ...domain import HexinferError
from ...engine import Engine
from ..streaming import say, stream_answer
from . import files
from .conversation import Conversation, Prepare, user_message
from .entries import FENCE, entries, unfenced

_HELP = f"""\
/system TEXT   sets the system prompt; alone, shows it; with "", removes it
/image FILE    attaches an image to the next message
/save FILE     writes the conversation as JSON, which the chat page imports too
/load FILE     goes on from a saved conversation
/clear         starts afresh, with the same system prompt
/exit          leaves, as Ctrl-D does

Ctrl-C stops an answer. Up and Ctrl-R bring back what you typed, and Tab completes.
For several lines, paste them, press Alt-Enter, or put them between {FENCE} and {FENCE}."""
# A path such as /etc/hosts is no command.
_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL)


class Session:
    def __init__(self, engine: Engine, prepare: Prepare, conversation: Conversation) -> None:
        self._engine, self._prepare, self._conversation = engine, prepare, conversation
        self._images: list[str] = []
        self._commands: dict[str, Callable[[str], str]] = {
            "/help": lambda _: _HELP,
            "/system": self._system,
            "/image": self._image,
            "/save": self._save,
            "/load": self._load,
            "/clear": self._clear,
        }

    def run(self) -> None:
        say("/help lists the commands. Ctrl-C stops an answer. /exit or Ctrl-D leaves.")
        for entry in entries([*self._commands, "/exit"]):
            if entry == "/exit":
                return
            try:
                if command := _COMMAND.fullmatch(entry):
                    say(self._obey(command[1], command[2] or ""))
                elif text := unfenced(entry):
                    self._ask(text)
            except HexinferError as error:
                say(f"error: {error}")
            except KeyboardInterrupt:
                say("\n[stopped, and left out of the conversation]")

    def _obey(self, name: str, argument: str) -> str:
        if name in self._commands:
            return self._commands[name](argument)
        close = difflib.get_close_matches(name, [*self._commands, "/exit"], n=1)
        hint = f"Did you mean {close[0]}?" if close else "/help lists them."
        raise HexinferError(f"There is no command {name}. {hint}")

    def _ask(self, text: str) -> None:
        conversation, context = self._conversation, self._engine.plan.max_model_len
        asked, self._images = user_message(text, self._images), []
        request, left_out = conversation.fit(asked, self._prepare, context)
        if left_out > conversation.left_out:
            say(
                f"note: The context of {context:,} tokens is full, so the model no longer sees the "
                f"oldest {left_out} messages."
            )
        with _noting_ctrl_c() as pressed:
            answer = stream_answer(self._engine, request, stopped=pressed)
        if answer.token_ids:
            request.parser().fill(answer)
            conversation.messages += [asked, answer.message]
            conversation.left_out = left_out

    def _system(self, text: str) -> str:
        if not text:
            return self._conversation.system or "There is no system prompt."
        system = "" if text == '""' else unfenced(text)
        self._prepare(Conversation(system).with_system([user_message("Hello", [])]))
        self._conversation.system = system
        return "The system prompt is set." if system else "The system prompt is removed."

    def _image(self, name: str) -> str:
        images = [*self._images, files.image_url(files.typed_path(name))]
        self._prepare([user_message("Hello", images)])  # refuses it now, and not with the question
        self._images = images
        return "It goes with your next message."

    def _save(self, name: str) -> str:
        files.save_conversation(self._conversation, path := files.typed_path(name))
        return f"Saved {len(self._conversation.messages)} messages to {path}."

    def _load(self, name: str) -> str:
        loaded = files.load_conversation(files.typed_path(name))
        # What this model cannot read, such as an image, would refuse every later message.
        loaded.fit(user_message("Hello", []), self._prepare, self._engine.plan.max_model_len)
        self._conversation = loaded
        return f"Loaded {len(loaded.messages)} messages."

    def _clear(self, _: str) -> str:
        self._conversation, self._images = Conversation(self._conversation.system), []
        return "The conversation is cleared."


@contextlib.contextmanager
def _noting_ctrl_c() -> Iterator[Callable[[], bool]]:
    """An interrupt inside a step would lose the prefix cache. A second Ctrl-C still is one."""
    before = signal.getsignal(signal.SIGINT)

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, before)

    signal.signal(signal.SIGINT, note)
    try:
        yield lambda: signal.getsignal(signal.SIGINT) is not note
    finally:
        signal.signal(signal.SIGINT, before)
