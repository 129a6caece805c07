"""Bind once, replay. Binding an op gives a command; compiling commands gives a program."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol


class StepShape(NamedTuple):
    """The rows that one step uses. All else that changes lives in the bound tensors."""

    tokens: int
    sequences: int = 0
    samples: int = 0


def bucket_shapes(decode: Iterable[int], mixed: Iterable[tuple[int, int]]) -> list[StepShape]:
    """What each graph is captured for. Every sequence may sample."""
    pairs = (*((size, size) for size in decode), *mixed)
    return [StepShape(tokens, sequences, sequences) for tokens, sequences in pairs]


class Command(Protocol):
    def run(self, shape: StepShape) -> None:
        """Runs on the leading rows of its tensors, and writes no others. A count may be 0."""


def is_capturable(command: Command) -> bool:
    """Whether it says that it only queues work on the device, which a graph can then record."""
    return getattr(command, "capturable", False)


class Program(Protocol):
    def run(self, shape: StepShape) -> None:
        """Has the effect of running its commands in order. It may return before they finish."""
