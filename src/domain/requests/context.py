"""The refusal of a request that does not fit the context."""

from ..errors import RequestError


class ContextLengthError(RequestError):
    def __init__(self, limit: int, detail: str) -> None:
        super().__init__(limit, detail)

    def _reason(self) -> str:
        # Clients look for these words to know that they should shorten the conversation.
        return "This model's maximum context length is {} tokens. {}".format(*self.args)
