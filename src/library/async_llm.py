"""vLLM's `AsyncLLM`, over an `AsyncEngine`."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Self

from ..domain import (
    HexinferError,
    OutputDelta,
    RequestError,
    RequestOutput,
    SamplingParams,
)
from ..domain.requests.lora import LoRARequest
from ..engine import AsyncEngine, Engine, Prompt
from ..wiring import build_engine
from .engine_args import EngineArgs
from .request_state import RequestState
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
            state = RequestState(request_id, request)
            while not state.finished:
                state.add(await inbox.get())
                while not (inbox.empty() or state.finished):
                    state.add(inbox.get_nowait())
                if state.streams and not state.finished:
                    yield state.take()
        # After the cleanup, since callers leave their loop as soon as they see `finished`.
        yield state.take()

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
