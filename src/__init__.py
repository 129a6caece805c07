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
from .llm import LLM

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineOptions",
    "HexinferError",
    "Logprob",
    "OutputDelta",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "ToolCall",
]
