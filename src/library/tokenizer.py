"""The engine's tokenizer, with the members that scripts use on one from transformers."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, cast, overload

from ..domain import HexinferError, RequestError
from ..domain.checks import as_list, whole_number
from ..ports import Message, OpenTokenizer, Tokenizer

_Conversation = Sequence[Message]


class Encoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class ScriptTokenizer:
    """It never pads or truncates, and gives lists."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        if tokenizer is None:
            raise HexinferError("The model has no tokenizer.json. Name one with `tokenizer`.")
        self._tokenizer = tokenizer

    def __len__(self) -> int:
        return self._tokenizer.vocabulary

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> Encoding:
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return Encoding(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(each, add_special_tokens) for each in text]
        return Encoding(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        listed = as_list(token_ids)
        ids = map(_token_id, [token_ids] if listed is None else listed)
        hidden = self._tokenizer.special_ids if skip_special_tokens else ()
        return self._tokenizer.decode([token for token in ids if token not in hidden])

    def batch_decode(
        self, sequences: Iterable[int | Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def tokenize(self, text: str) -> list[str]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens=False))

    @overload
    def apply_chat_template(
        self, conversation: _Conversation, *, tokenize: Literal[False], **variables: Any
    ) -> str: ...
    @overload
    def apply_chat_template(
        self, conversation: Sequence[_Conversation], *, tokenize: Literal[False], **variables: Any
    ) -> list[str]: ...
    @overload
    def apply_chat_template(
        self, conversation: _Conversation | Sequence[_Conversation], **variables: Any
    ) -> Any: ...
    def apply_chat_template(
        self,
        conversation: _Conversation | Sequence[_Conversation],
        *,
        tokenize: bool = True,
        return_dict: bool = False,
        chat_template: str | None = None,
        **variables: Any,
    ) -> Any:
        """Other keywords, such as `tools` and `add_generation_prompt`, go to the template."""
        for name in ("padding", "truncation", "return_tensors", "return_assistant_tokens_mask"):
            if variables.pop(name, None):
                raise RequestError(f"This tokenizer has no {name}. Leave it out.")
        render = functools.partial(
            self._tokenizer.render_chat,
            template=chat_template,
            variables={"add_generation_prompt": False, **variables},
        )
        text: str | list[str]
        if conversation and isinstance(conversation[0], list | tuple):
            text = [render(each) for each in cast(Sequence[_Conversation], conversation)]
        else:
            text = render(cast(_Conversation, conversation))
        if not tokenize:
            return text
        encoding = self(text, add_special_tokens=False)
        return encoding if return_dict else encoding.input_ids

    @overload
    def convert_ids_to_tokens(self, ids: int) -> str: ...
    @overload
    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]: ...
    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> str | list[str]:
        if (listed := as_list(ids)) is None:
            return self._open.piece(_token_id(ids))
        return [self._open.piece(_token_id(token)) for token in listed]

    @overload
    def convert_tokens_to_ids(self, tokens: str) -> int | None: ...  # type: ignore[overload-overlap]
    @overload
    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int | None]: ...
    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int | None] | None:
        if isinstance(tokens, str):
            return self._ids.get(tokens, self.unk_token_id)
        return [self.convert_tokens_to_ids(token) for token in tokens]

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    @functools.cached_property
    def vocab_size(self) -> int:
        """Without the added tokens, which `len` counts."""
        return len(json.loads(self._open.definition())["model"]["vocab"])

    @property
    def all_special_ids(self) -> list[int]:
        return sorted(self._tokenizer.special_ids)

    @functools.cached_property
    def bos_token(self) -> str | None:
        return self._named("bos_token")

    @functools.cached_property
    def eos_token(self) -> str | None:
        return self._named("eos_token")

    @functools.cached_property
    def pad_token(self) -> str | None:
        return self._named("pad_token")

    @functools.cached_property
    def unk_token(self) -> str | None:
        return self._named("unk_token")

    @property
    def bos_token_id(self) -> int | None:
        return self._ids.get(self.bos_token or "")

    @property
    def eos_token_id(self) -> int | None:
        return self._tokenizer.end_id

    @property
    def pad_token_id(self) -> int | None:
        return self._ids.get(self.pad_token or "")

    @property
    def unk_token_id(self) -> int | None:
        return self._ids.get(self.unk_token or "")

    def _named(self, name: str) -> str | None:
        """The port shows its named tokens only to chat templates."""
        anything = [{"role": "user", "content": ""}]
        template = "{{ " + name + " or '' }}"
        return self._tokenizer.render_chat(anything, template=template, variables={}) or None

    @property
    def _open(self) -> OpenTokenizer:
        if not isinstance(self._tokenizer, OpenTokenizer):
            raise HexinferError("The vocabulary needs a tokenizer that is an OpenTokenizer.")
        return self._tokenizer

    @functools.cached_property
    def _ids(self) -> Mapping[str, int]:
        piece = self._open.piece
        return {text: token for token in range(len(self)) if (text := piece(token))}


def _token_id(token: object) -> int:
    return whole_number("A token id", token, 0, 2**32 - 1, RequestError)
