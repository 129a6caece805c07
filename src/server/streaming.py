"""Sending a job's answer, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Iterable, Iterator

from fastapi import Response
from starlette.types import Receive, Scope, Send

from .generation import Generation
from .http import events
from .http.client import disconnection
from .http.errors import ApiError
from .http.json_pieces import encode, next_chunk, pieces
from .job import Deltas, Job
from .monitoring.requests import notes_of
from .schema import JsonObject

# Writing out more tokens than this would hold up the event loop, so a thread does it in chunks.
_TOKENS_INLINE = 256


class GenerationResponse(Response):
    """Speaks ASGI itself, so that a token costs one small JSON object and one write."""

    def __init__(self, job: Job, generation: Generation, keep_alive: float) -> None:
        super().__init__()
        self._job, self._generation, self._keep_alive = job, generation, keep_alive
        self._gone = False
        self._begun: set[int] = set()
        self._written = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.create_task(self._stop_on_disconnect(receive))]
        try:
            self._generation.start()
            if self._job.body.stream:
                tasks.append(asyncio.create_task(self._wake_when_silent()))
                await self._stream(send, events.last_words(scope["path"]))
            else:
                await self._send_whole(send)
        except ApiError as error:
            await error.send(scope, receive, send)
        finally:
            for task in tasks:
                task.cancel()
            self._generation.stop()
            notes_of(scope).update(self._generation.summary())

    async def _stop_on_disconnect(self, receive: Receive) -> None:
        await disconnection(receive)
        self._gone = True
        self._generation.stop()

    async def _wake_when_silent(self) -> None:
        while True:
            if (left := self._silence_left()) <= 0:
                self._generation.wake()
            await asyncio.sleep(left if left > 0 else self._keep_alive)

    def _silence_left(self) -> float:
        return self._written + self._keep_alive - time.monotonic()

    async def _send_whole(self, send: Send) -> None:
        deltas = await self._generation.take()

        def answer() -> JsonObject:
            return self._job.writer.whole(deltas, self._generation.usage()) | self._job.fields

        if self._is_heavy(deltas):
            texts = pieces(await asyncio.to_thread(answer))
            body, more = await asyncio.to_thread(next_chunk, texts)
        else:
            body, more = encode(answer()).encode(), False
        headers = [(b"content-type", b"application/json")]
        headers += [] if more else [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send, body, more=more)
        if more:
            await self._send_chunks(send, texts)
            await self._write(send, b"", more=False)

    async def _stream(self, send: Send, last_words: str) -> None:
        generation, writer = self._generation, self._job.writer
        await send(events.stream_start())
        await self._write(send, _framed(writer.opening()))
        try:
            while not generation.drained:
                deltas = await generation.take()
                news = writer.events(deltas, generation.usage())
                if self._is_heavy(deltas):
                    await self._send_chunks(send, events.in_pieces(news))
                else:
                    await self._write(send, _framed(news))
                if self._gone:
                    return
                if self._silence_left() <= 0:
                    sign = _framed(writer.keep_alive(generation.usage()))
                    await self._write(send, sign or events.COMMENT.encode())
            ending = writer.closing(generation.usage())
        except ApiError as error:
            ending = writer.failure(error)
        await self._write(send, _framed(ending) + last_words.encode(), more=False)

    async def _send_chunks(self, send: Send, texts: Iterator[str]) -> None:
        """Each is made once the client has taken the one before."""
        more = True
        while more and not self._gone:
            body, more = await asyncio.to_thread(next_chunk, texts)
            await self._write(send, body)

    async def _write(self, send: Send, body: bytes, *, more: bool = True) -> None:
        if body or not more:
            await send({"type": "http.response.body", "body": body, "more_body": more})
            self._written = time.monotonic()

    def _is_heavy(self, deltas: Deltas) -> bool:
        job, tokens = self._job, len(deltas)
        if job.shows_prompt:
            firsts = {index for index, _ in deltas} - self._begun
            self._begun |= firsts
            tokens += sum(len(job.requests[index // job.n].token_ids) for index in firsts)
        return tokens > _TOKENS_INLINE


def _framed(news: Iterable[JsonObject]) -> bytes:
    return "".join(map(events.framed, news)).encode()
