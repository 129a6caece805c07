"""Each route's reading of its body, and its spelling of the results."""

import base64
import time
import uuid
from collections.abc import Callable
from typing import NamedTuple

from ...engine.pooling.reader import PoolingReader, PoolingRequest, Watch
from ...engine.pooling.results import Floats
from ..http.json_pieces import LargeItems
from ..schema import JsonObject
from ..settings import ServerSettings
from .schema import EmbeddingBody, RerankBody, ScoreBody


class Reading(NamedTuple):
    reader: PoolingReader
    settings: ServerSettings
    watch: Watch


class PoolingJob(NamedTuple):
    request: PoolingRequest
    answer: Callable[[Floats], JsonObject]


def embeddings_job(body: EmbeddingBody, reading: Reading) -> PoolingJob:
    request = reading.reader.embeddings(body.inputs, body.params, reading.watch)

    def spelt(row: Floats) -> object:
        if body.encoding_format == "float":
            return row.tolist()
        return base64.b64encode(row.astype("<f4").tobytes()).decode()

    def answer(rows: Floats) -> JsonObject:
        data = (
            {"object": "embedding", "index": index, "embedding": spelt(row)}
            for index, row in enumerate(rows)
        )
        return _envelope("embd", request, reading) | {"object": "list", "data": LargeItems(data)}

    return PoolingJob(request, answer)


def score_job(body: ScoreBody, reading: Reading) -> PoolingJob:
    queries, documents = ([x] if isinstance(x, str) else x for x in (body.text_1, body.text_2))
    template = reading.settings.chat_template
    request = reading.reader.scores(queries, documents, body.params, template, reading.watch)

    def answer(scores: Floats) -> JsonObject:
        data = [
            {"object": "score", "index": index, "score": score}
            for index, score in enumerate(scores.tolist())
        ]
        return _envelope("score", request, reading) | {"object": "list", "data": data}

    return PoolingJob(request, answer)


def rerank_job(body: RerankBody, reading: Reading) -> PoolingJob:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    template = reading.settings.chat_template
    request = reading.reader.scores([body.query], texts, body.params, template, reading.watch)

    def answer(scores: Floats) -> JsonObject:
        ranked = sorted(enumerate(scores.tolist()), key=lambda pair: -pair[1])
        results = (
            {"index": index, "relevance_score": score}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index, score in ranked[: body.top_n or None]
        )
        return _envelope("rerank", request, reading) | {"results": results}

    return PoolingJob(request, answer)


def _envelope(kind: str, request: PoolingRequest, reading: Reading) -> JsonObject:
    return {
        "id": f"{kind}-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": reading.settings.names[0],
        "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), request.tokens),
    }
