"""The grammar port: which tokens may come next in a structured answer."""

from collections.abc import Collection, Sequence
from typing import Protocol

from ..domain.chat.reply import Reply
from ..domain.errors import RequestError
from ..domain.requests.structured import StructuredOutputsParams


class Matcher(Protocol):
    """A place in a grammar."""

    @property
    def allowed(self) -> int:
        """Bit `t` allows token `t`. The end tokens are allowed wherever the text may end."""

    @property
    def packed(self) -> bytes | memoryview:
        """The same bits as little-endian bytes, of any length."""

    @property
    def complete(self) -> bool:
        """Whether the text matches, and nothing may follow it."""

    @property
    def accepting(self) -> bool:
        """Whether the text matches."""

    def accepts_without(self, tail: str) -> bool:
        """Whether the text, which ends with `tail`, matches once that is cut off."""

    def advance(self, token: int) -> None:
        """Takes an allowed token as text. Raises `RequestError` if that is too much work.

        It may take long, and any thread may call it.
        """

    def copy(self) -> "Matcher": ...


class GrammarCompiler(Protocol):
    def compile(self, shape: StructuredOutputsParams | Reply, end_ids: Collection[int]) -> Matcher:
        """The start of a grammar, or a `RequestError`. Any thread may call it."""

    def advance(self, steps: Sequence[tuple[Matcher, int]]) -> list[RequestError | None]:
        """Advances each of its matchers by a token, and returns what each would have raised.

        It may take long, and any thread may call it.
        """
