"""Sending a job's answer, whole or as server-sent events."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs
from fastapi import Response
from starlette.types import Receive, Scope, Send

from ...domain import OutputDelta
from ..generation import Generation, usage
from ..http.client import disconnection
from ..http.errors import ApiError
from ..http.json_pieces import encode, next_chunk, pieces
from ..job import Job
from .schema import JsonObject

_Deltas = Sequence[tuple[int, OutputDelta]]
_Spell = Callable[[object], Iterable[str]]
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
# Writing out more tokens than this would hold up the event loop, so a thread does it in chunks.
_TOKENS_INLINE = 256


class GenerationResponse(Response):
    """Speaks ASGI itself, so that a token costs one small JSON object and one write."""

    def __init__(self, job: Job, generation: Generation) -> None:
        super().__init__()
        self._job, self._generation = job, generation
        self._opening = f'{encode(job.envelope)[:-1]},"choices":['
        self._described = self._gone = False
        self._sent = [0] * len(job.writers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._stop_on_disconnect(receive))
        try:
            self._generation.start()
            await (self._stream(send) if self._job.body.stream else self._send_whole(send))
        except ApiError as error:
            await error.response()(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.stop()

    async def _stop_on_disconnect(self, receive: Receive) -> None:
        await disconnection(receive)
        self._gone = True
        self._generation.stop()

    async def _send_whole(self, send: Send) -> None:
        deltas = await self._generation.take()
        if self._is_heavy(deltas):
            texts = self._whole(deltas, pieces)
            body, more = await asyncio.to_thread(next_chunk, texts)
        else:
            body, more = "".join(self._whole(deltas, _at_once)).encode(), False
        headers = [(b"content-type", b"application/json")]
        headers += [] if more else [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _write(send, body, more=more)
        if more:
            await self._send_chunks(send, texts)
            await _write(send, b"", more=False)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        last_events = ""
        try:
            while deltas := await self._generation.take():
                if self._is_heavy(deltas):
                    await self._send_chunks(send, self._events(deltas, pieces))
                elif text := "".join(self._events(deltas, _at_once)):
                    await _write(send, text.encode())
                if self._gone:
                    return
            if self._job.body.stream_options.include_usage:
                used = encode(self._generation.usage())
                last_events = f'data: {self._opening}],"usage":{used}}}\n\n'
        except ApiError as error:
            last_events = f"data: {encode(error.body)}\n\n"
        await _write(send, f"{last_events}data: [DONE]\n\n".encode(), more=False)

    async def _send_chunks(self, send: Send, texts: Iterator[str]) -> None:
        """Each is made once the client has taken the one before."""
        more = True
        while more and not self._gone:
            body, more = await asyncio.to_thread(next_chunk, texts)
            await _write(send, body)

    def _whole(self, deltas: _Deltas, spell: _Spell) -> Iterator[str]:
        job = self._job
        answers: list[list[OutputDelta]] = [[] for _ in job.writers]
        for choice, delta in deltas:
            answers[choice].append(delta)
        choices = map(lambda writer, answer: writer.write(_joined(answer)), job.writers, answers)
        fields = {"usage": self._generation.usage()} | job.describe_prompt(answers[0][0])
        yield from self._object(choices, fields, spell)

    def _events(self, deltas: _Deltas, spell: _Spell) -> Iterator[str]:
        job = self._job
        options = job.body.stream_options
        for index, delta in deltas:
            self._sent[index] += 1
            if (choice := job.writers[index].write(delta)) is None:
                continue
            fields: JsonObject = {} if self._described else job.describe_prompt(delta)
            self._described = True
            if options.include_usage and options.continuous_usage_stats:
                prompt = job.requests[index // job.body.n].token_ids
                fields["usage"] = usage(len(prompt), self._sent[index] * job.counts_completions)
            yield "data: "
            yield from self._object((choice,), fields, spell)
            yield "\n\n"

    def _object(
        self, choices: Iterable[object], fields: JsonObject, spell: _Spell
    ) -> Iterator[str]:
        yield self._opening
        for place, choice in enumerate(choices):
            if place:
                yield ","
            yield from spell(choice)
        yield "]"
        for name, value in fields.items():
            yield f',"{name}":'
            yield from spell(value)
        yield "}"

    def _is_heavy(self, deltas: _Deltas) -> bool:
        job, body = self._job, self._job.body
        shows_prompt = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        tokens = len(deltas)
        if shows_prompt and tokens <= _TOKENS_INLINE:
            firsts = {index for index, _ in deltas if not self._sent[index]}
            tokens += sum(len(job.requests[index // body.n].token_ids) for index in firsts)
        return tokens > _TOKENS_INLINE


def _at_once(value: object) -> Iterable[str]:
    return (encode(value),)


async def _write(send: Send, body: bytes, *, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})


def _joined(deltas: Sequence[OutputDelta]) -> OutputDelta:
    return attrs.evolve(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[step for delta in deltas for step in delta.logprobs or ()],
        prompt_logprobs=deltas[0].prompt_logprobs,
    )
