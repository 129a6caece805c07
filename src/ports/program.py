"""Bind once, replay. Binding an op gives a command; compiling commands gives a program."""

from typing import NamedTuple, Protocol


class StepShape(NamedTuple):
    """The rows that one step uses. All else that changes lives in the bound tensors."""

    tokens: int
    sequences: int = 0
    samples: int = 0


class Command(Protocol):
    def run(self, shape: StepShape) -> None:
        """Runs on the leading rows of its tensors, and writes no others. A count may be 0."""


class Program(Protocol):
    def run(self, shape: StepShape) -> None:
        """Has the effect of running its commands in order. It may return before they finish."""
