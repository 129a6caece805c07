"""vLLM's `AsyncLLM`, over an `AsyncEngine`."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Self

import attrs

from ..domain import (
    CompletionOutput,
    HexinferError,
    OutputDelta,
    RequestError,
    RequestOutput,
    SamplingParams,
)
from ..domain.requests.lora import LoRARequest
from ..domain.requests.sampling import RequestOutputKind
from ..engine import AsyncEngine, Engine, Prompt, Request
from ..wiring import build_engine
from .engine_args import EngineArgs
from .tokenizer import ScriptTokenizer

# None stands for an abort.
_Inbox = asyncio.Queue[OutputDelta | BaseException | None]


class AsyncLLM:
    """Requests from any number of tasks of one event loop share its batches."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._streams = AsyncEngine(engine)
        self._inboxes: dict[str, _Inbox] = {}
        self._aborts: dict[str, Callable[[], None]] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(build_engine(engine_args.model, engine_args.options))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields as `sampling_params.output_kind` says. Closing or cancelling it aborts."""
        if request_id in self._inboxes:
            raise RequestError(f"The request id {request_id} is in use. Choose another.")
        inbox = self._inboxes[request_id] = _Inbox()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._inboxes.pop, request_id)
            request = await asyncio.to_thread(
                self.engine.prepare, prompt, sampling_params, lora_request=lora_request
            )
            self._aborts[request_id] = self._streams.submit(request, inbox.put_nowait)
            cleanup.callback(lambda: self._aborts.pop(request_id)())
            progress = _Progress(request_id, request)
            while not progress.finished:
                progress.add(await inbox.get())
                while not (inbox.empty() or progress.finished):
                    progress.add(inbox.get_nowait())
                final_only = request.params.output_kind is RequestOutputKind.FINAL_ONLY
                if not (progress.finished or final_only):
                    yield progress.take()
        # After the cleanup, since callers leave their loop as soon as they see `finished`.
        yield progress.take()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Its open answers end with `finish_reason="abort"`. An unknown id is ignored."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if each in self._aborts:
                self._aborts[each]()
            if each in self._inboxes:
                self._inboxes[each].put_nowait(None)

    def get_tokenizer(self) -> ScriptTokenizer:
        return ScriptTokenizer(self.engine.tokenizer)

    async def reset_prefix_cache(self) -> bool:
        return await asyncio.to_thread(self.engine.reset_prefix_cache)

    async def check_health(self) -> None:
        if failure := self._streams.failure:
            raise HexinferError(f"The engine has failed: {failure}") from failure

    def shutdown(self) -> None:
        """Fails the open requests, and releases the weights and the cache."""
        self._streams.close()


class _Progress:
    """What a request has produced and, under `DELTA`, not yet yielded."""

    def __init__(self, request_id: str, request: Request) -> None:
        self._params = request.params
        self._answers: dict[int, CompletionOutput] = {}
        self._open = set(range(request.params.n))
        self._header = RequestOutput(
            request_id=request_id,
            prompt=request.text,
            prompt_token_ids=list(request.token_ids),
            outputs=[],
        )

    @property
    def finished(self) -> bool:
        return not self._open

    def add(self, item: OutputDelta | BaseException | None) -> None:
        if isinstance(item, BaseException):
            raise item
        if item is None:
            while self._open:
                self._answer(self._open.pop()).finish_reason = "abort"
            return
        answer = self._answer(item.index)
        answer.text += item.text
        answer.token_ids += item.token_ids
        answer.finish_reason, answer.stop_reason = item.finish_reason, item.stop_reason
        if answer.logprobs is not None:
            answer.logprobs += item.logprobs or ()
        if item.finish_reason:
            self._open.discard(item.index)
        if item.index == 0:
            self._header.num_cached_tokens = item.num_cached_tokens
            self._header.prompt_logprobs = item.prompt_logprobs or self._header.prompt_logprobs

    def take(self) -> RequestOutput:
        outputs = [
            attrs.evolve(
                answer,
                token_ids=answer.token_ids.copy(),
                logprobs=None if answer.logprobs is None else answer.logprobs.copy(),
            )
            for _, answer in sorted(self._answers.items())
        ]
        output = attrs.evolve(self._header, outputs=outputs, finished=self.finished)
        if self._params.output_kind is RequestOutputKind.DELTA:
            self._answers.clear()
            self._header.prompt_logprobs = None
        return output

    def _answer(self, index: int) -> CompletionOutput:
        fresh = CompletionOutput(index, logprobs=None if self._params.logprobs is None else [])
        return self._answers.setdefault(index, fresh)
