"""The offline front end."""

import functools
import logging
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import RLock
from types import TracebackType
from typing import Self, Unpack, cast

from .adapters.io.progress import no_progress, terminal_progress
from .domain import (
    HexinferError,
    OutputDelta,
    Plan,
    RequestError,
    RequestOutput,
    SamplingParams,
)
from .domain.errors import naming_prompt
from .domain.requests.lora import LoRARequest
from .domain.requests.outputs import OutputJoiner
from .domain.requests.pooling import (
    EmbeddingRequestOutput,
    PoolingParams,
    ScoringRequestOutput,
    cannot,
)
from .engine import Engine, Prompt, Request
from .engine.pooling.core import PoolingEngine
from .library import pooling
from .library.engine_args import EngineArgs
from .library.keywords import EngineKeywords
from .library.tokenizer import ScriptTokenizer
from .library.vllm_keywords import read_options
from .models import ArchitectureReader
from .ports import Adapter, Message
from .wiring import build_any_engine

_log = logging.getLogger("hexinfer")
_Params = SamplingParams | Sequence[SamplingParams] | None
_Loras = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model, loaded and ready. Calls from several threads share its batches.

    `model` is a hub name, a folder or a GGUF file, and `options` are `EngineOptions`' fields.
    `adapters` and `architectures` are as in `hexinfer.wiring.build_engine`.
    vLLM's harmless keywords, such as `trust_remote_code`, are ignored.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        adapters: Sequence[Adapter] | None = None,
        architectures: Mapping[str, ArchitectureReader] | None = None,
        **options: Unpack[EngineKeywords],
    ) -> None:
        settings = read_options(options)
        self._engine = build_any_engine(
            model, settings, adapters=adapters, architectures=architectures
        )
        self._turn = RLock()
        self._inboxes: dict[str, list[OutputDelta]] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    @property
    def engine(self) -> Engine:
        """Only a model that generates text has one."""
        if not isinstance(self._engine, Engine):
            raise cannot(self.plan.model, "generate text")
        return self._engine

    @property
    def plan(self) -> Plan:
        return self._engine.plan

    def get_tokenizer(self) -> ScriptTokenizer:
        return ScriptTokenizer(self._engine.tokenizer)

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model suggests, as a copy that is yours to change."""
        return self.engine.default_params

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix. While a request is open it does nothing, and says False."""
        return self.engine.reset_prefix_cache()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: _Loras = None,
    ) -> list[RequestOutput]:
        """Completes the prompts together, in their order.

        A bad prompt refuses the call before any is run, and the error has its `index`.
        After Ctrl-C, the `KeyboardInterrupt` has `outputs`: each result, or None if unfinished.

        `sampling_params` is one for all or one for each; by default, what the model suggests.
        So is `lora_request`, where None is the base model.
        An answer that cannot go on ends with `finish_reason="error"`, and the others are kept.
        `use_tqdm=False` hides the progress bar.
        """
        listed = cast(Sequence[Prompt], prompts if isinstance(prompts, list | tuple) else [prompts])
        return self._complete(self.engine.prepare, listed, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: _Params = None,
        *,
        tools: Sequence[Mapping[str, object]] | None = None,
        tool_choice: str | Mapping[str, object] | None = None,
        parallel_tool_calls: bool = True,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        cache_salt: str | None = None,
        use_tqdm: bool = True,
        lora_request: _Loras = None,
    ) -> list[RequestOutput]:
        """Answers a conversation, or a list of them, through the model's chat template.

        Each answer has its `content`, `reasoning` and `tool_calls`. The two parsers override the
        format that is recognised from the template.
        """
        several = (
            isinstance(messages, list | tuple)
            and messages
            and isinstance(messages[0], list | tuple)
        )
        conversations = cast(Sequence[Sequence[Message]], messages if several else [messages])
        prepare = functools.partial(
            self.engine.prepare_chat,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            tool_call_parser=tool_call_parser,
            reasoning_parser=reasoning_parser,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            cache_salt=cache_salt,
        )
        return self._complete(prepare, conversations, sampling_params, lora_request, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Request,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Generator[OutputDelta, None, None]:
        """Yields one prompt's answer as it comes. Closing the generator aborts it.

        For a conversation, pass what `llm.engine.prepare_chat` returns.
        """
        if not isinstance(prompt, Request):
            prompt = self.engine.prepare(prompt, sampling_params, lora_request=lora_request)
        elif sampling_params is not None or lora_request is not None:
            raise RequestError("A prepared request has its sampling settings and adapter already.")
        return self._stream(prompt)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """An embedding for each prompt. One that is too long is refused, unless it may be cut."""
        params = pooling.with_truncation(pooling_params, truncate_prompt_tokens)
        return pooling.embed(self._pooler("embed text"), prompts, params, use_tqdm=use_tqdm)

    def score(
        self,
        queries: Prompt | Sequence[Prompt],
        documents: Prompt | Sequence[Prompt],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
        use_tqdm: bool = True,
    ) -> list[ScoringRequestOutput]:
        """Scores each document against the one query, or against its own.

        A reranker reads each pair together. An embedding model gives the pair's cosine.
        """
        engine = self._pooler("score pairs of texts")
        params = pooling.with_truncation(pooling_params, truncate_prompt_tokens)
        return pooling.score(engine, queries, documents, params, chat_template, use_tqdm=use_tqdm)

    def close(self) -> None:
        """Releases the weights and the cache."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _pooler(self, wish: str) -> PoolingEngine:
        if not isinstance(self._engine, PoolingEngine):
            raise cannot(self.plan.model, wish)
        return self._engine

    def _stream(self, request: Request) -> Generator[OutputDelta, None, None]:
        inbox: list[OutputDelta] = []
        with self._queued([request], inbox, {}):
            while True:
                for delta in self._receive(inbox):
                    if delta.finish_reason == "error":
                        raise HexinferError(str(delta.stop_reason))
                    yield delta
                    if delta.finished:
                        return

    def _complete(
        self,
        prepare: Callable[..., Request],
        prompts: Sequence[object],
        sampling_params: _Params,
        lora_request: _Loras,
        show_progress: bool,
    ) -> list[RequestOutput]:
        requests: list[Request] = []
        inbox: list[OutputDelta] = []
        done: dict[int, OutputJoiner] = {}
        places: dict[str, int] = {}
        count = len(prompts)
        try:
            loras = _one_each(lora_request, count, "LoRARequests")
            for place, params in enumerate(_one_each(sampling_params, count, "SamplingParams")):
                with naming_prompt(place, count):
                    requests.append(prepare(prompts[place], params, lora_request=loras[place]))
            with self._queued(requests, inbox, places):
                self._wait(inbox, places, done, show_progress and count > 1)
            return [_output(done[place], request) for place, request in enumerate(requests)]
        except KeyboardInterrupt as interrupt:
            # With a subclass, Python would no longer exit as an interrupted process does.
            vars(interrupt)["outputs"] = [
                _output(done[place], requests[place]) if place in done else None
                for place in range(count)
            ]
            interrupt.add_note(f"Its `outputs` has the {len(done)} finished results of {count}.")
            raise

    def _wait(
        self,
        inbox: list[OutputDelta],
        places: Mapping[str, int],
        done: dict[int, OutputJoiner],
        show: bool,
    ) -> None:
        """Deltas are joined as they come: kept, they would bring on full garbage collections."""
        joiners = {request_id: OutputJoiner() for request_id in places}
        with (terminal_progress if show else no_progress)("Generating", len(places)) as advance:
            while len(done) < len(places):
                for delta in self._receive(inbox):
                    joiners[delta.request_id].add(delta)
                    if delta.finish_reason == "error":
                        place = places[delta.request_id]
                        _log.warning("The answer to prompt %d failed: %s", place, delta.stop_reason)
                    if delta.finished:
                        done[places[delta.request_id]] = joiners[delta.request_id]
                        advance(1)

    @contextmanager
    def _queued(
        self, requests: Sequence[Request], inbox: list[OutputDelta], places: dict[str, int]
    ) -> Iterator[None]:
        """Meanwhile their deltas go to `inbox`, whoever steps. Their ids are noted in `places`."""
        try:
            with self._turn:
                for place, request in enumerate(requests):
                    request_id = self.engine.add(request)
                    places[request_id], self._inboxes[request_id] = place, inbox
            yield
        finally:
            with self._turn:
                for request_id in places:
                    self.engine.abort(request_id)
                    self._inboxes.pop(request_id, None)

    def _receive(self, inbox: list[OutputDelta]) -> list[OutputDelta]:
        """Empties the inbox, after a step unless another caller's has brought something."""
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


def _output(joiner: OutputJoiner, request: Request) -> RequestOutput:
    result = joiner.output(request.text, request.token_ids)
    for output in result.outputs if request.reply else ():
        request.parser().fill(output)
    return result


def _one_each(given: object, count: int, name: str) -> Sequence[object]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"There are {count} prompts and {len(given)} {name}.")
    return given
