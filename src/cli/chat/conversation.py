"""A conversation, and the part of it that still fits the context."""

from collections.abc import Callable, Sequence

import attrs

from ...domain.requests.context import ContextLengthError
from ...engine import Request
from ...ports import Message

Prepare = Callable[[Sequence[Message]], Request]


@attrs.define
class Conversation:
    system: str = ""
    messages: list[Message] = attrs.Factory(list)
    left_out: int = 0
    """The oldest messages, which the model no longer sees. They are still saved."""

    def with_system(self, messages: Sequence[Message]) -> list[Message]:
        return (
            [{"role": "system", "content": self.system}, *messages] if self.system else [*messages]
        )

    def fit(self, asked: Message, prepare: Prepare, context: int) -> tuple[Request, int]:
        """The request for an answer, and how many messages it leaves out.

        Half of the turns go at a time, since each cut makes the whole prompt miss the cache.
        """
        messages, start = [*self.messages, asked], self.left_out
        while True:
            turns = [at for at in range(start + 1, len(messages)) if messages[at]["role"] == "user"]
            try:
                request = prepare(self.with_system(messages[start:]))
                room = min(request.params.max_tokens or context, context // 4)
                if len(request.token_ids) + room <= context or not turns:
                    return request, start
            except ContextLengthError:
                if not turns:
                    raise
            start = turns[(len(turns) - 1) // 2]


def user_message(text: str, images: Sequence[str]) -> Message:
    """`images` are data URLs."""
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}
