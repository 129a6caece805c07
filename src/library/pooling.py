"""`llm.embed` and `llm.score`, over a pooling engine."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from ..adapters.io.progress import no_progress, terminal_progress
from ..domain.requests.pooling import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingParams,
    ScoringOutput,
    ScoringRequestOutput,
)
from ..engine.pooling.core import PoolingEngine
from ..engine.pooling.reader import PoolingRequest


def with_truncation(params: PoolingParams | None, tokens: int | None) -> PoolingParams:
    params = PoolingParams() if params is None else params
    if tokens is None or not isinstance(params, PoolingParams):
        return params
    return attrs.evolve(params, truncate_prompt_tokens=tokens)


def embed(
    engine: PoolingEngine, prompts: object, params: PoolingParams, *, use_tqdm: bool
) -> list[EmbeddingRequestOutput]:
    request = engine.reader.embeddings(_listed(prompts), params)
    return [
        EmbeddingRequestOutput(str(index), EmbeddingOutput(row), request.token_ids(index))
        for index, row in enumerate(_results(engine, request, "Embedding", use_tqdm))
    ]


def score(
    engine: PoolingEngine,
    queries: object,
    documents: object,
    params: PoolingParams,
    chat_template: str | None,
    *,
    use_tqdm: bool,
) -> list[ScoringRequestOutput]:
    request = engine.reader.scores(_listed(queries), _listed(documents), params, chat_template)
    return [
        ScoringRequestOutput(str(index), ScoringOutput(value), request.token_ids(index))
        for index, value in enumerate(_results(engine, request, "Scoring", use_tqdm))
    ]


def _listed(prompts: object) -> Sequence[object]:
    """An array, a table's column or a generator is a list. A list of ids is one prompt."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], int) else listed


def _results(engine: PoolingEngine, request: PoolingRequest, label: str, show: bool) -> Any:
    count = len(request.sequences)
    with (terminal_progress if show and count > 1 else no_progress)(label, count) as advance:
        future = engine.submit(request, advance)
        try:
            return future.result().tolist()
        finally:
            future.cancel()
