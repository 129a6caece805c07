"""The offline front end."""

import logging
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from threading import RLock
from types import TracebackType
from typing import Self, cast

from .adapters.io.progress import no_progress, terminal_progress
from .domain import (
    EngineOptions,
    HexinferError,
    OutputDelta,
    Plan,
    RequestError,
    RequestOutput,
    SamplingParams,
)
from .domain.requests.outputs import join_deltas
from .engine import Prompt, Request
from .models import ArchitectureReader
from .ports import Adapter, Message
from .wiring import build_engine

_log = logging.getLogger("hexinfer")
_Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, loaded and ready. Calls from several threads share its batches.

    `model` is a hub name or a folder, and `options` are the fields of `EngineOptions`.
    `adapters` and `architectures` are as in `hexinfer.wiring.build_engine`.
    `trust_remote_code` is accepted for vLLM's users. A checkpoint's code never runs.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        adapters: Sequence[Adapter] | None = None,
        architectures: Mapping[str, ArchitectureReader] | None = None,
        trust_remote_code: object = False,
        **options: object,
    ) -> None:
        settings = EngineOptions.from_keywords(options)
        self.engine = build_engine(model, settings, adapters=adapters, architectures=architectures)
        self._turn = RLock()
        self._inboxes: dict[str, list[OutputDelta]] = {}

    @property
    def plan(self) -> Plan:
        return self.engine.plan

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Completes the prompts together, in their order. One bad prompt refuses the whole call.

        `sampling_params` is one for all or one for each; by default, what the model suggests.
        An answer that cannot go on ends with `finish_reason="error"`, and the others are kept.
        `use_tqdm=False` hides the progress bar.
        """
        listed = cast(Sequence[Prompt], prompts if isinstance(prompts, list | tuple) else [prompts])
        params = _one_each(sampling_params, len(listed))
        return self._complete(list(map(self.engine.prepare, listed, params)), use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: _Params = None,
        *,
        tools: Sequence[Mapping[str, object]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answers a conversation, or a list of them, through the model's chat template."""
        several = (
            isinstance(messages, list | tuple)
            and messages
            and isinstance(messages[0], list | tuple)
        )
        conversations = cast(Sequence[Sequence[Message]], messages if several else [messages])
        requests = [
            self.engine.prepare_chat(
                conversation,
                params,
                tools=tools,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for conversation, params in zip(
                conversations, _one_each(sampling_params, len(conversations)), strict=True
            )
        ]
        return self._complete(requests, use_tqdm)

    def stream(
        self, prompt: Prompt | Request, sampling_params: SamplingParams | None = None
    ) -> Generator[OutputDelta, None, None]:
        """Yields one prompt's answer as it comes. Closing the generator aborts it.

        For a conversation, pass what `llm.engine.prepare_chat` returns.
        """
        ready = isinstance(prompt, Request)
        request = (
            prompt if isinstance(prompt, Request) else self.engine.prepare(prompt, sampling_params)
        )
        if ready and sampling_params is not None:
            raise RequestError("A prepared request has its sampling settings already.")
        return self._stream(request)

    def close(self) -> None:
        """Releases the weights and the cache."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _stream(self, request: Request) -> Generator[OutputDelta, None, None]:
        with closing(self._run([request])) as run:
            for _, delta in run:
                if delta.finish_reason == "error":
                    raise HexinferError(str(delta.stop_reason))
                yield delta

    def _complete(self, requests: Sequence[Request], show_progress: bool) -> list[RequestOutput]:
        deltas: list[list[OutputDelta]] = [[] for _ in requests]
        progress = terminal_progress if show_progress and len(requests) > 1 else no_progress
        with progress("Generating", len(requests)) as advance, closing(self._run(requests)) as run:
            for place, delta in run:
                deltas[place].append(delta)
                if delta.finish_reason == "error":
                    _log.warning("The answer to prompt %d failed: %s", place, delta.stop_reason)
                if delta.finished:
                    advance(1)
        return [
            join_deltas(stream, request.text, request.token_ids)
            for stream, request in zip(deltas, requests, strict=True)
        ]

    def _run(self, requests: Sequence[Request]) -> Generator[tuple[int, OutputDelta], None, None]:
        """Yields each delta with its request's place. A step may serve another caller's too."""
        inbox: list[OutputDelta] = []
        places: dict[str, int] = {}
        try:
            with self._turn:
                for place, request in enumerate(requests):
                    request_id = self.engine.add(request)
                    places[request_id], self._inboxes[request_id] = place, inbox
            unfinished = len(requests)
            while unfinished:
                for delta in self._receive(inbox):
                    unfinished -= delta.finished
                    yield places[delta.request_id], delta
        finally:
            with self._turn:
                for request_id in places:
                    self.engine.abort(request_id)
                    self._inboxes.pop(request_id, None)

    def _receive(self, inbox: list[OutputDelta]) -> list[OutputDelta]:
        with self._turn:
            if not inbox:
                if not self.engine.unfinished:
                    raise HexinferError(
                        "The request was dropped: a step failed, or the engine closed."
                    )
                for delta in self.engine.step():
                    self._inboxes.get(delta.request_id, []).append(delta)
            received = inbox.copy()
            inbox.clear()
            return received


def _one_each(params: _Params, count: int) -> Sequence[SamplingParams | None]:
    if not isinstance(params, Sequence):
        return [params] * count
    if len(params) != count:
        raise RequestError(f"There are {count} prompts and {len(params)} SamplingParams.")
    return params
