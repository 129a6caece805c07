"""The routes that only the page calls. They need the key, and are no part of the API."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response

from ...engine import Engine
from ..http.bodies import parse_json, read_bytes
from ..http.errors import ApiError, json_response
from ..prompts import sampling_defaults
from ..settings import MARKDOWN_PATH, MAX_MARKDOWN_LENGTH, ServerSettings
from .markdown import to_html

_Route = Callable[[Request], Awaitable[Response]]
_MOST_BYTES_A_CHARACTER = 12  # a pair of JSON escapes


def add_page_routes(app: FastAPI, describe_model: _Route) -> None:
    one_at_a_time = asyncio.Lock()  # more threads would only take the GIL from the engine

    async def markdown(request: Request) -> Response:
        raw = await read_bytes(request, _MOST_BYTES_A_CHARACTER * MAX_MARKDOWN_LENGTH)
        async with one_at_a_time:
            return await asyncio.to_thread(_rendered, raw)

    app.get("/page/model", include_in_schema=False)(describe_model)
    app.post(MARKDOWN_PATH, include_in_schema=False)(markdown)


def model_description(engine: Engine, settings: ServerSettings) -> _Route:
    async def describe(request: Request) -> Response:
        defaults = sampling_defaults(engine, settings)
        defaults["max_tokens"] = settings.sampling_overrides.get("max_tokens")
        numbers = {name: each for name, each in defaults.items() if type(each) in (int, float)}
        return json_response(
            {
                "name": settings.names[0],
                "takes_images": engine.plan.model.vision is not None,
                "sampling": numbers,
                "plan": engine.plan.as_json(),
            }
        )

    return describe


def _rendered(raw: bytes) -> Response:
    text = parse_json(raw).get("text")
    if not isinstance(text, str) or len(text) > MAX_MARKDOWN_LENGTH:
        raise ApiError(400, f"text must be a string of at most {MAX_MARKDOWN_LENGTH} characters.")
    return json_response({"html": to_html(text)})
