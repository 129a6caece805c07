"""Fast, exact inference for Hugging Face language models."""

from .domain import (
    CompletionOutput,
    EngineOptions,
    HexinferError,
    Logprob,
    OutputDelta,
    RequestError,
    RequestOutput,
    SamplingParams,
    StructuredOutputsParams,
    ToolCall,
)
from .domain.requests.lora import LoRARequest
from .domain.requests.outputs import FinishReason
from .domain.requests.pooling import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingParams,
    ScoringOutput,
    ScoringRequestOutput,
)
from .domain.requests.sampling import RequestOutputKind, SamplingKeywords
from .library.async_llm import AsyncLLM
from .library.engine_args import EngineArgs
from .library.keywords import EngineKeywords
from .library.llm_engine import LLMEngine
from .library.prompts import EmbedsPrompt, TextPrompt, TokensPrompt
from .llm import LLM

# vLLM's other names for them.
AsyncEngineArgs = EngineArgs
AsyncLLMEngine = AsyncLLM

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EmbedsPrompt",
    "EngineArgs",
    "EngineKeywords",
    "EngineOptions",
    "FinishReason",
    "HexinferError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "OutputDelta",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingKeywords",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
]
