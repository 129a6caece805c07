"""The refusals that hexinfer raises."""


class HexinferError(Exception):
    """A refusal. Its message names the cause and the cure."""


class RequestError(HexinferError, ValueError):
    """One request is at fault. The engine goes on serving the others."""


class UnavailableError(HexinferError):
    """An adapter cannot run on this machine."""

    def __init__(self, reason: str, *, hardware_present: bool = False) -> None:
        """Set `hardware_present` if only software is missing: the user is then warned."""
        super().__init__(reason)
        self.hardware_present = hardware_present


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
