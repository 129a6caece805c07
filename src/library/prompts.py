"""The dicts that a prompt can be, with vLLM's names for them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NotRequired, TypedDict

if TYPE_CHECKING:
    from torch import Tensor


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, object]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    multi_modal_data: NotRequired[Mapping[str, object]]
    cache_salt: NotRequired[str]


class EmbedsPrompt(TypedDict):
    prompt_embeds: "Tensor"
    cache_salt: NotRequired[str]
