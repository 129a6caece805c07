"""Sending a job's answer, whole or as server-sent events."""

import asyncio
import json
from collections.abc import Sequence

import attrs
from fastapi import Response
from starlette.types import Receive, Scope, Send

from ...domain import OutputDelta
from ..generation import Generation, usage
from ..http.errors import ApiError, json_response
from ..job import Job
from .schema import JsonObject

_Deltas = Sequence[tuple[int, OutputDelta]]
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
# Writing out more scores than this would hold up the event loop, so a thread does it.
_SCORES_INLINE = 256


class GenerationResponse(Response):
    """Speaks ASGI itself, so that a token costs one small JSON object and one write."""

    def __init__(self, job: Job, generation: Generation) -> None:
        super().__init__()
        self._job, self._generation = job, generation
        self._opening = f'data: {_encode(job.envelope)[:-1]},"choices":['
        self._described = False
        self._sent = [0] * len(job.writers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._stop_on_disconnect(receive))
        try:
            self._generation.start()
            if self._job.body.stream:
                await self._stream(send)
            else:
                deltas = await self._generation.take()
                heavy = _is_heavy(deltas)
                whole = await asyncio.to_thread(self._whole, deltas) if heavy else None
                await (whole or self._whole(deltas))(scope, receive, send)
        except ApiError as error:
            await error.response()(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.stop()

    async def _stop_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.stop()

    def _whole(self, deltas: _Deltas) -> Response:
        job = self._job
        answers: list[list[OutputDelta]] = [[] for _ in job.writers]
        for choice, delta in deltas:
            answers[choice].append(delta)
        choices = [
            writer.write(_joined(answer))
            for writer, answer in zip(job.writers, answers, strict=True)
        ]
        fields = {"choices": choices, "usage": self._generation.usage()}
        return json_response(job.envelope | fields | job.describe_prompt(answers[0][0]))

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        last_events = ""
        try:
            while deltas := await self._generation.take():
                heavy = _is_heavy(deltas)
                text = await asyncio.to_thread(self._events, deltas) if heavy else None
                if body := (self._events(deltas) if text is None else text).encode():
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            if self._job.body.stream_options.include_usage:
                last_events = self._event("", {"usage": self._generation.usage()})
        except ApiError as error:
            last_events = f"data: {_encode(error.body)}\n\n"
        await send(
            {"type": "http.response.body", "body": f"{last_events}data: [DONE]\n\n".encode()}
        )

    def _events(self, deltas: _Deltas) -> str:
        job, events = self._job, []
        options = job.body.stream_options
        for index, delta in deltas:
            self._sent[index] += job.counts_completions
            if (choice := job.writers[index].write(delta)) is None:
                continue
            fields: JsonObject = {} if self._described else job.describe_prompt(delta)
            self._described = True
            if options.include_usage and options.continuous_usage_stats:
                prompt = job.requests[index // job.body.n].token_ids
                fields["usage"] = usage(len(prompt), self._sent[index])
            events.append(self._event(_encode(choice), fields))
        return "".join(events)

    def _event(self, choice: str, fields: JsonObject) -> str:
        return f"{self._opening}{choice}]{',' + _encode(fields)[1:] if fields else '}'}\n\n"


def _is_heavy(deltas: _Deltas) -> bool:
    scores = 0
    for _, delta in deltas:
        scores += len(delta.prompt_logprobs or ()) + len(delta.logprobs or ())
    return scores > _SCORES_INLINE


def _joined(deltas: Sequence[OutputDelta]) -> OutputDelta:
    return attrs.evolve(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[step for delta in deltas for step in delta.logprobs or ()],
        prompt_logprobs=deltas[0].prompt_logprobs,
    )
