"""The refusal of a request that does not fit the context."""

from ..errors import RequestError


class ContextLengthError(RequestError):
    def __init__(self, limit: int, tokens: int, detail: str) -> None:
        """The prompt has at least that many `tokens`."""
        super().__init__(limit, tokens, detail)
        self.limit, self.tokens = limit, tokens

    def _reason(self) -> str:
        # Clients look for these words to know that they should shorten the conversation.
        return f"This model's maximum context length is {self.limit} tokens. {self.args[2]}"
