"""The grammar port: which tokens may come next in a structured answer."""

from collections.abc import Collection
from typing import Protocol

from ..domain.requests.structured import StructuredOutputsParams


class Matcher(Protocol):
    """A place in a grammar."""

    @property
    def allowed(self) -> int:
        """Bit `t` allows token `t`. The end tokens are allowed wherever the text may end."""

    @property
    def complete(self) -> bool:
        """Whether the text matches, and nothing may follow it."""

    def advance(self, token: int) -> None:
        """Takes an allowed token. Raises `RequestError` if the grammar proves too complex."""

    def copy(self) -> "Matcher": ...


class GrammarCompiler(Protocol):
    def compile(self, structure: StructuredOutputsParams, end_ids: Collection[int]) -> Matcher:
        """The start of a grammar, or a `RequestError`. Any thread may call it."""
