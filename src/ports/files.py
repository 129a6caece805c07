"""Ports for what comes with a model: its settings, tensors and tokenizer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from ..domain.dtypes import DType

if TYPE_CHECKING:
    from torch import Tensor

Message = Mapping[str, object]


class Checkpoint(Protocol):
    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """A host tensor, as stored. `shape` and `dtype` say what the caller hopes for."""


class Tokenizer(Protocol):
    """Every method may be called from any thread."""

    @property
    def vocabulary(self) -> int:
        """One more than its highest id."""

    @property
    def special_ids(self) -> Collection[int]: ...

    @property
    def end_id(self) -> int | None:
        """Its end-of-sequence token. The model's generation config may name more."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Never truncates or pads, and adds no special token that the text already has."""

    def decode(self, ids: Sequence[int]) -> str:
        """Keeps special tokens. An incomplete character becomes U+FFFD."""

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        template: str | None,
        variables: Mapping[str, object],
    ) -> str:
        """The prompt for a conversation, special tokens included."""


@runtime_checkable
class OpenTokenizer(Tokenizer, Protocol):
    """A tokenizer that shows its vocabulary. Structured output needs one."""

    def definition(self) -> str:
        """In the format of `tokenizer.json`."""

    def piece(self, token: int) -> str:
        """A token as the vocabulary spells it."""

    def fragment(self, token: int) -> bytes:
        """The bytes of a token that holds part of a character."""


@runtime_checkable
class BytewiseTokenizer(Tokenizer, Protocol):
    """A tokenizer that can say if a text is just its tokens' bytes. Those stream faster."""

    @property
    def token_text(self) -> Callable[[int], str] | None:
        """A quick `decode([token])`, or None unless a token reads the same after any other."""


@runtime_checkable
class PairTokenizer(Tokenizer, Protocol):
    """A tokenizer that shows its special tokens' places. A pooling model needs one."""

    @property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text."""

    @property
    def pair_wrapping(self) -> tuple[list[int], list[int], list[int], bool]:
        """Those before, between and after two texts, and whether the second has type 1."""

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """With no special tokens, and on several threads."""


@runtime_checkable
class ModelSource(Protocol):
    """A model's files. Nothing is fetched before it is asked for."""

    def config(self) -> Mapping[str, object]: ...

    def generation_config(self) -> Mapping[str, object]: ...

    def tokenizer(self) -> Tokenizer | None:
        """None for a model that has none. It then takes and gives only token ids."""

    def checkpoint(self) -> Checkpoint: ...


class Progress(Protocol):
    def __call__(self, label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        """Shows one task. The function that it yields advances it."""
