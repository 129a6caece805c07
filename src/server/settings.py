"""How a server is set up, and the limits that it states."""

from collections.abc import Mapping, Sequence

import attrs

from ..domain import HexinferError
from ..domain.requests.lora import LoRARequest

MAX_JSON_DEPTH = 64
MAX_JSON_ITEMS = 1 << 18
MAX_MESSAGES = 1 << 14
MAX_TEXT_TOKENS = 1 << 20
MAX_PROMPT_TOKENS = 1 << 24
MAX_ALLOWED_TOKENS = 1 << 19
MAX_BUFFERED_TOKENS = 3_000_000
MAX_N = 128
MAX_COMPLETIONS = 1024
MAX_POOLING_INPUTS = 2048
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_BAD_WORDS = 128
MAX_EDITED_TOKENS = 1024
MAX_TOOLS = 1024
MAX_SALT_LENGTH = 1024
MAX_MARKDOWN_LENGTH = 1 << 17
MAX_BODY_BYTES = 8 << 20
MAX_BODY_BYTES_WITH_IMAGES = 64 << 20
MAX_QUEUE_LENGTH = 1024
MAX_STREAM_DELAY = 0.05
MAX_STORE_BYTES = 256 << 20
KEEP_ALIVE_INTERVAL = 15.0
LOG_STATS_INTERVAL = 10.0
MARKDOWN_PATH = "/page/markdown"
GENERATING_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
EMBEDDINGS_PATH = "/v1/embeddings"
SCORE_PATHS = ("/v1/score", "/score")
RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")


@attrs.frozen(kw_only=True)
class ServerSettings:
    model: str
    names: Sequence[str]
    """What requests may call the model. Answers and metrics use the first."""
    lora_modules: Sequence[LoRARequest] = ()
    """Each is served as a model of its own name."""
    api_keys: Sequence[str] = attrs.field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, object] = attrs.Factory(dict)
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    use_generation_config: bool = True
    sampling_overrides: Mapping[str, object] = attrs.Factory(dict)
    max_body_bytes: int = MAX_BODY_BYTES
    max_buffered_tokens: int = MAX_BUFFERED_TOKENS
    max_queue_length: int = MAX_QUEUE_LENGTH
    max_stream_delay: float = MAX_STREAM_DELAY
    max_store_bytes: int = MAX_STORE_BYTES
    keep_alive_interval: float = KEEP_ALIVE_INTERVAL
    log_stats_interval: float = LOG_STATS_INTERVAL
    root_path: str = ""

    def __attrs_post_init__(self) -> None:
        for each in self.lora_modules:
            if self.served.count(each.lora_name) > 1:
                raise HexinferError(f"Two models are named {each.lora_name}. Rename the adapter.")

    @property
    def served(self) -> list[str]:
        return [*self.names, *(each.lora_name for each in self.lora_modules)]


@attrs.frozen(kw_only=True)
class RouterSettings:
    replicas: Sequence[str] = ()
    prefill: Sequence[str] = ()
    decode: Sequence[str] = ()
    api_keys: Sequence[str] = attrs.field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    root_path: str = ""
    max_body_bytes: int = MAX_BODY_BYTES
    keep_alive_interval: float = KEEP_ALIVE_INTERVAL

    def __attrs_post_init__(self) -> None:
        if not bool(self.prefill) == bool(self.decode) != bool(self.replicas):
            raise HexinferError("Give either --replicas, or both --prefill and --decode.")
