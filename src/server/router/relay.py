"""One request's way through the router: to a replica, or to prefill and then to decode."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Awaitable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import httpx2
from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..http import events
from ..http.client import disconnection
from ..http.errors import ApiError, shut_down
from ..monitoring.requests import SERVER_NOTE, notes_of
from ..schema import JsonObject
from .bodies import TRANSFER_FIELD, SplitBody, WholeBody
from .keep_alives import KeepAlives
from .upstreams import Pool, Upstream

T = TypeVar("T")
_log = logging.getLogger("hexinfer")
_RETURNED_HEADERS = (
    b"content-type",
    b"cache-control",
    b"retry-after",
    b"www-authenticate",
    b"x-accel-buffering",
)
_TRY_ANOTHER = (429, 503)
_RELEASE_SECONDS = 5


class Servers(NamedTuple):
    client: httpx2.AsyncClient
    prefill: Pool
    answering: Pool
    """The decode servers, or the replicas."""
    keep_alive_interval: float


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
        body: bytes | SplitBody | WholeBody,
    ) -> None:
        """A split body is prefilled first. Any other goes straight to a server that answers."""
        super().__init__()
        self._servers, self._method, self._path = servers, method, path
        self._sent_headers, self._body = headers, body
        self._held: _Held | None = None
        self._prefill_refusal = ""
        self._waiting = False
        """Whether a stream has been opened for keep-alives, so that a status is too late."""
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _unless(disconnection(receive), self._answer(send, notes_of(scope)))
        except (ApiError, asyncio.CancelledError) as cause:
            error = cause if isinstance(cause, ApiError) else shut_down()
            if self._started or self._waiting:
                ending = events.framed(error.event(self._path)) + events.last_words(self._path)
                await send({"type": "http.response.body", "body": ending.encode()})
            else:
                await error.send(scope, receive, send)
        finally:
            await self._release()

    async def _answer(self, send: Send, notes: dict[str, object]) -> None:
        body, stored = self._body, self._path.startswith("/v1/responses/")
        pool = self._servers.answering
        prompt: Sequence[int] = ()
        if isinstance(body, WholeBody):
            stored, prompt, body = body.needs_store, body.prompt, body.raw
        elif isinstance(body, SplitBody):
            stored, signs = body.needs_store, KeepAlives(self._path, body.model)
            if body.gains_from_prefill:
                prefill = self._prefill(body.for_prefill())
                await (_unless(self._keep_alive(send, signs), prefill) if body.streams else prefill)
            body = body.for_decode(self._held.params if self._held else None, signs.for_decode())

        # Any one of the servers may hold a stored response.
        try_another = (*_TRY_ANOTHER, 404) if stored else _TRY_ANOTHER

        async def relay(server: Upstream) -> httpx2.Response:
            async with self._ask(server, body) as answer:
                if answer.status_code in try_another:
                    await answer.aread()
                else:
                    server.seen.add(prompt if answer.is_success else ())
                    await self._pass_on(answer, send)
                return answer

        busy: httpx2.Response | None = None
        for server in pool.candidates(prompt):
            notes[SERVER_NOTE] = server.url
            try:
                with server.in_use():
                    # One that is only down may be draining, and will still answer.
                    answer = await _unless(server.silent.wait(), relay(server))
            except httpx2.HTTPError as error:
                server.mark(error)
                answer = None
            if answer is None:
                del notes[SERVER_NOTE]
                if self._started:
                    raise ApiError(502, f"The {server.title} was lost. Ask again.")
            elif answer.status_code not in try_another:
                return
            elif busy is None or answer.status_code != 404:
                busy = answer
        if busy is None:
            raise ApiError(503, f"No {pool.servers[0].title} answers. The router's log says why.")
        await self._pass_on(busy, send)

    async def _keep_alive(self, send: Send, signs: KeepAlives) -> None:
        """Until it is cancelled. A decode server sends its own."""
        while True:
            await asyncio.sleep(self._servers.keep_alive_interval)
            if not self._waiting:
                self._waiting = True
                await send(events.stream_start())
            sign = signs.next().encode()
            await send({"type": "http.response.body", "body": sign, "more_body": True})

    async def _prefill(self, body: bytes) -> None:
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
        if self._waiting and not streams:
            raise _refusal(answer)
        headers = [(k.lower(), v) for k, v in answer.headers.raw if k.lower() in _RETURNED_HEADERS]
        headers += [] if streams else [(b"content-length", b"%d" % len(rest))]
        start = {"type": "http.response.start", "status": answer.status_code, "headers": headers}
        if streams:
            unsent = bytearray()
            async for data in answer.aiter_bytes():
                unsent += data
                # One event may be very long, so only what is new is searched.
                if (end := unsent.rfind(b"\n\n", -len(data) - 1)) >= 0:
                    whole, unsent = bytes(unsent[: end + 2]), unsent[end + 2 :]
                    await self._start(start, send)
                    await send({"type": "http.response.body", "body": whole, "more_body": True})
            rest = bytes(unsent)
        await self._start(start, send)
        await send({"type": "http.response.body", "body": rest})

    async def _start(self, start: JsonObject, send: Send) -> None:
        """Until the first event is sent, another decode server can take over."""
        if not self._started:
            self._started = True
            if not self._waiting:
                await send(start)

    async def _release(self) -> None:
        """Even a decode server that answered may not have asked for it. Else the lease ends it."""
        if self._held and not self._held.server.down.is_set():
            with contextlib.suppress(httpx2.HTTPError):
                await self._servers.client.post(
                    f"{self._held.server.url}/kv_transfer/release",
                    content=json.dumps({TRANSFER_FIELD: self._held.params}),
                    headers=self._sent_headers,
                    timeout=_RELEASE_SECONDS,
                )


def _refusal(answer: httpx2.Response) -> ApiError:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        error = answer.json()["error"]
        return ApiError(answer.status_code, error["message"], error.get("param"), error.get("code"))
    return ApiError(502, f"The decode server answered {answer.status_code}. Ask again.")


def _transfer_params(answer: httpx2.Response) -> JsonObject | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if answer.is_success and isinstance(params := answer.json()[TRANSFER_FIELD], dict):
            return params
    return None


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
