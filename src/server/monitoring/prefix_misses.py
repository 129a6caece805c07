"""Saying where a prompt parted from the nearest one that its owner has had computed."""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...domain import Plan
from ...domain.cache.keys import CacheKey
from ...domain.cache.resume import SNAPSHOT_INTERVAL
from ...domain.chat.messages import as_text
from ...engine import Request
from ..prompts import PromptReader

_PROMPTS_KEPT = 256


class _Prompt(NamedTuple):
    first_key: CacheKey
    """It is sealed with the API key and the salt."""
    tokens: NDArray[np.int32]
    tools: int


class Comparison(NamedTuple):
    prompt: _Prompt
    shared: int
    """Tokens in common with the nearest prompt."""
    parting: str
    """Empty if there is no such prompt, or one of the two goes on from the other."""


class PromptHistory:
    """The latest prompts, as many as the cache could hold. Any thread may call it."""

    def __init__(self, plan: Plan) -> None:
        self._room = plan.kv_tokens
        # What a cache that has lost nothing may still compute again.
        self._slack = SNAPSHOT_INTERVAL if plan.state_bytes else plan.block_size
        self._prompts: list[_Prompt] = []
        self._lock = threading.Lock()

    def compare(self, request: Request, reader: PromptReader) -> Comparison:
        conversation = reader.conversation
        tools = hash(as_text(conversation.variables.get("tools"))) if conversation else 0
        prompt = _Prompt(request.cache_keys[0], _tokens(request), tools)
        with self._lock:
            earlier = self._prompts[::-1]
        shared, nearest = max(
            ((_shared(prompt, each), each) for each in earlier),
            key=lambda pair: pair[0],
            default=(0, prompt),
        )
        if shared in (0, len(prompt.tokens), len(nearest.tokens)):
            return Comparison(prompt, shared, "")
        parting = f"parted at token {shared} of {len(nearest.tokens)}"
        if conversation and request.text and not request.images:
            offset = len(reader.tokenizer.decode(request.token_ids[:shared]))
            if (place := reader.template.message_at(conversation, offset)) is not None:
                sources = conversation.sources
                parting += f", in {sources[place] if sources else f'messages[{place}]'}"
        return Comparison(prompt, shared, parting + ", with other tools" * (tools != nearest.tools))

    def computed(self, comparison: Comparison, cached: int) -> str:
        """Remembers the prompt, and says why it missed the cache, if it did."""
        prompt, shared, parting = comparison
        with self._lock:
            kept = [each for each in self._prompts if _shared(prompt, each) < len(each.tokens)]
            self._prompts = [*kept[1 - _PROMPTS_KEPT :], prompt]
            excess = sum(len(each.tokens) for each in self._prompts) - self._room
            while excess > 0:
                excess -= len(self._prompts.pop(0).tokens)
        evicted = f"evicted from token {cached}" if shared - cached > self._slack else ""
        return "; ".join(filter(None, (evicted, parting)))


def _tokens(request: Request) -> NDArray[np.int32]:
    """An image's first token is replaced by a number that tells it from others."""
    tokens, images = np.array(request.token_ids, np.int32), request.images
    for image, places in zip(images.images, images.places, strict=True) if images else ():
        tokens[places[0]] = ~int.from_bytes(image.file.digest[:3])
    return tokens


def _shared(one: _Prompt, other: _Prompt) -> int:
    if one.first_key != other.first_key:
        return 0
    length = min(len(one.tokens), len(other.tokens))
    differs = one.tokens[:length] != other.tokens[:length]
    return int(differs.argmax()) if differs.any() else length
