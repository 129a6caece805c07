"""One request's way through the router: to a prefill server, and then to a decode server."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Awaitable, Mapping
from typing import NamedTuple, TypeVar

import httpx2
from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..http.errors import ApiError
from ..openai.schema import JsonObject
from .upstreams import Pool, Upstream

T = TypeVar("T")
_log = logging.getLogger("hexinfer")
_FIELD = "kv_transfer_params"
_RETURNED_HEADERS = (
    b"content-type",
    b"cache-control",
    b"retry-after",
    b"www-authenticate",
    b"x-accel-buffering",
)
_TRY_ANOTHER = (429, 503)
_RELEASE_SECONDS = 5
# They cannot change the prompt, and would cost the prefill server time or contradict one token.
_FOR_DECODE_ONLY = (
    "best_of",
    "echo",
    "logprobs",
    "max_completion_tokens",
    "min_tokens",
    "n",
    "response_format",
    "stream",
    "stream_options",
    "structured_outputs",
    "top_logprobs",
)


class Servers(NamedTuple):
    client: httpx2.AsyncClient
    prefill: Pool
    decode: Pool


class _Held(NamedTuple):
    server: Upstream
    params: JsonObject


class Relay(Response):
    """Whatever goes wrong with prefill, decode is asked anyway: its answer is one engine's."""

    def __init__(
        self,
        servers: Servers,
        method: str,
        path: str,
        headers: Mapping[bytes, bytes],
        body: bytes | JsonObject,
    ) -> None:
        """A parsed body is prefilled first. Bytes go straight to a decode server."""
        super().__init__()
        self._servers, self._method, self._path = servers, method, path
        self._sent_headers, self._body = headers, body
        self._held: _Held | None = None
        self._prefill_refusal = ""
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _unless(_disconnection(receive), self._answer(send))
        except ApiError as error:
            if self._started:
                event = f"data: {json.dumps(error.body)}\n\ndata: [DONE]\n\n"
                await send({"type": "http.response.body", "body": event.encode()})
            else:
                await error.response()(scope, receive, send)
        finally:
            await self._release()

    async def _answer(self, send: Send) -> None:
        body = self._body
        if isinstance(body, dict):
            values = {name: value for name, value in body.items() if name != _FIELD}
            if _gains_from_prefill(values):
                await self._prefill(values)
            body = _encode(values | ({_FIELD: self._held.params} if self._held else {}))

        async def relay(server: Upstream) -> httpx2.Response:
            async with self._ask(server, body) as answer:
                if answer.status_code in _TRY_ANOTHER:
                    await answer.aread()
                else:
                    await self._pass_on(answer, send)
                return answer

        busy: httpx2.Response | None = None
        for server in self._servers.decode.candidates():
            try:
                with server.in_use():
                    # One that is only down may be draining, and will still answer.
                    answer = await _unless(server.silent.wait(), relay(server))
            except httpx2.HTTPError as error:
                server.mark(error)
                answer = None
            if answer is None and self._started:
                raise ApiError(502, "The decode server was lost. Ask again.")
            if answer is not None and answer.status_code not in _TRY_ANOTHER:
                return
            busy = answer or busy
        if busy is None:
            raise ApiError(503, "No decode server answers. Start one, or check --decode.")
        await self._pass_on(busy, send)

    async def _prefill(self, values: JsonObject) -> None:
        kept = {name: value for name, value in values.items() if name not in _FOR_DECODE_ONLY}
        body = _encode(kept | {"max_tokens": 1, _FIELD: {"do_remote_decode": True}})

        async def ask(server: Upstream) -> httpx2.Response:
            async with self._ask(server, body) as answer:
                await answer.aread()
                return answer

        for server in self._servers.prefill.candidates():
            if server.down.is_set():
                return
            try:
                with server.in_use():
                    # A machine that has lost power closes no connection.
                    answer = await _unless(server.down.wait(), ask(server))
            except httpx2.HTTPError as error:
                server.mark(error)
                continue
            if answer is not None and answer.status_code not in _TRY_ANOTHER:
                if params := _transfer_params(answer):
                    self._held = _Held(server, params)
                else:
                    self._prefill_refusal = f"{server.url} said {answer.text[:300]!r}"
                return

    def _ask(
        self, server: Upstream, body: bytes
    ) -> contextlib.AbstractAsyncContextManager[httpx2.Response]:
        return self._servers.client.stream(
            self._method, server.url + self._path, content=body, headers=self._sent_headers
        )

    async def _pass_on(self, answer: httpx2.Response, send: Send) -> None:
        if answer.is_success and self._prefill_refusal:
            _log.warning("A decode server computed a prompt itself: %s", self._prefill_refusal)
        streams = answer.headers.get("content-type", "").startswith("text/event-stream")
        # Read whole, so that a server that dies meanwhile is replaced by another.
        rest = b"" if streams else await answer.aread()
        headers = [(k.lower(), v) for k, v in answer.headers.raw if k.lower() in _RETURNED_HEADERS]
        headers += [] if streams else [(b"content-length", b"%d" % len(rest))]
        start = {"type": "http.response.start", "status": answer.status_code, "headers": headers}
        if streams:
            async for data in answer.aiter_bytes():
                events, end, rest = (rest + data).rpartition(b"\n\n")
                if end:
                    await self._start(start, send)
                    await send(
                        {"type": "http.response.body", "body": events + end, "more_body": True}
                    )
        await self._start(start, send)
        await send({"type": "http.response.body", "body": rest})

    async def _start(self, start: JsonObject, send: Send) -> None:
        """Until the first event is sent, another decode server can take over."""
        if not self._started:
            self._started = True
            await send(start)

    async def _release(self) -> None:
        """Even a decode server that answered may not have asked for it. Else the lease ends it."""
        if self._held and not self._held.server.down.is_set():
            with contextlib.suppress(httpx2.HTTPError):
                await self._servers.client.post(
                    f"{self._held.server.url}/kv_transfer/release",
                    content=json.dumps({_FIELD: self._held.params}),
                    headers=self._sent_headers,
                    timeout=_RELEASE_SECONDS,
                )


def _encode(values: JsonObject) -> bytes:
    """No longer than it need be, since the servers limit a body's size too."""
    text = json.dumps(values, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # a lone surrogate, as JSON escapes it


def _gains_from_prefill(values: JsonObject) -> bool:
    """Not if decode has to score the prompt, or cuts it by a `max_tokens` that prefill lacks."""

    def asked(name: str) -> bool:
        return values.get(name) is not None and values[name] is not False

    echoes = values.get("echo") is True and "messages" not in values
    scores = asked("prompt_logprobs") or (echoes and asked("logprobs"))
    return not scores and values.get("truncate_prompt_tokens") != -1


def _transfer_params(answer: httpx2.Response) -> JsonObject | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if answer.is_success and isinstance(params := answer.json()[_FIELD], dict):
            return params
    return None


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _unless(interruption: Awaitable[object], work: Awaitable[T]) -> T | None:
    """The work's result, or None if the interruption comes first and cancels it."""
    working, waiting = asyncio.ensure_future(work), asyncio.ensure_future(interruption)
    try:
        await asyncio.wait((working, waiting), return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
        working.cancel()
        await asyncio.wait((working,))
    return None if working.cancelled() else working.result()
