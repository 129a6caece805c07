"""The value that every policy returns."""

from typing import Generic, TypeVar

import attrs

T_co = TypeVar("T_co", covariant=True)


@attrs.frozen
class Decision(Generic[T_co]):
    """A choice, why it was made, and anything about it that may surprise the user."""

    value: T_co
    reason: str
    warnings: tuple[str, ...] = ()

    def named(self, name: str) -> "Decision[str]":
        return Decision(name, self.reason, self.warnings)
