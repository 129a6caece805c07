"""The refusals that hexinfer raises."""

import contextlib
from collections.abc import Iterator


class HexinferError(Exception):
    """A refusal. Its message names the cause and the cure."""


class RequestError(HexinferError, ValueError):
    """One request is at fault. The engine goes on serving the others."""

    index: int | None = None
    """Which of a call's prompts was refused, counting from 0."""

    def __str__(self) -> str:
        return self._reason() if self.index is None else f"Prompt {self.index}: {self._reason()}"

    def _reason(self) -> str:
        return super().__str__()


class RankError(HexinferError):
    """The engine has lost a rank. A server's clients may see the message."""


class UnavailableError(HexinferError):
    """An adapter cannot run on this machine."""

    def __init__(self, reason: str, *, hardware_present: bool = False) -> None:
        """Set `hardware_present` if only software is missing: the user is then warned."""
        super().__init__(reason)
        self.hardware_present = hardware_present


@contextlib.contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """A refusal raised inside says which prompt it is about, if there are several."""
    try:
        yield
    except RequestError as error:
        error.index = index if count > 1 else None
        raise


@contextlib.contextmanager
def naming_draft() -> Iterator[None]:
    """A refusal raised inside would otherwise seem to be about the model."""
    try:
        yield
    except HexinferError as error:
        raise HexinferError(f"The draft cannot run. {error}") from None


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
