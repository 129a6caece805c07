"""How a server is set up, and the limits that it states."""

from collections.abc import Mapping, Sequence

import attrs

from ..domain import HexinferError, SamplingParams
from ..domain.chat.reasoning import REASONING_PARSERS
from ..domain.chat.tool_calls import TOOL_CALL_PARSERS
from ..domain.checks import one_of

MAX_JSON_DEPTH = 64
MAX_JSON_ITEMS = 1 << 18
MAX_MESSAGES = 1 << 14
MAX_TEXT_TOKENS = 1 << 20
MAX_PROMPT_TOKENS = 1 << 24
MAX_ALLOWED_TOKENS = 1 << 19
MAX_BUFFERED_TOKENS = 3_000_000
MAX_N = 128
MAX_COMPLETIONS = 1024
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_BAD_WORDS = 128
MAX_EDITED_TOKENS = 1024
MAX_TOOLS = 128
MAX_SALT_LENGTH = 1024
MAX_BODY_BYTES = 8 << 20
MAX_QUEUE_LENGTH = 1024
MAX_STREAM_DELAY = 0.05


@attrs.frozen(kw_only=True)
class ServerSettings:
    model: str
    names: Sequence[str]
    """What requests may call the model. Answers and metrics use the first."""
    api_keys: Sequence[str] = attrs.field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, object] = attrs.Factory(dict)
    auto_tool_choice: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    use_generation_config: bool = True
    sampling_overrides: Mapping[str, object] = attrs.Factory(dict)
    max_body_bytes: int = MAX_BODY_BYTES
    max_buffered_tokens: int = MAX_BUFFERED_TOKENS
    max_queue_length: int = MAX_QUEUE_LENGTH
    max_stream_delay: float = MAX_STREAM_DELAY

    def __attrs_post_init__(self) -> None:
        for name, known in (
            ("tool_call_parser", TOOL_CALL_PARSERS),
            ("reasoning_parser", REASONING_PARSERS),
        ):
            if (chosen := getattr(self, name)) is not None:
                object.__setattr__(self, name, one_of(f"--{name.replace('_', '-')}", chosen, known))
        if self.auto_tool_choice and self.tool_call_parser is None:
            raise HexinferError(
                "--enable-auto-tool-choice needs --tool-call-parser: "
                f"{' or '.join(TOOL_CALL_PARSERS)}."
            )
        if not all(isinstance(origin, str) for origin in self.allowed_origins):
            raise HexinferError('--allowed-origins lists strings, such as "https://a.example".')
        if not all(self.api_keys):
            raise HexinferError("--api-key is empty. Give a key, or leave the flag out.")
        SamplingParams.from_keywords(self.sampling_overrides)
