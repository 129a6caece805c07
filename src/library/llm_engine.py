"""vLLM's `LLMEngine`: add requests and step, with whole outputs in place of deltas."""

from collections.abc import Iterable
from typing import Self

from ..domain import RequestOutput, SamplingParams
from ..domain.requests.lora import LoRARequest
from ..engine import Engine, Prompt
from ..wiring import build_engine
from .engine_args import EngineArgs
from .request_state import RequestState
from .tokenizer import ScriptTokenizer


class LLMEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._states: dict[str, RequestState] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(build_engine(engine_args.model, engine_args.options))

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
    ) -> None:
        request = self.engine.prepare(prompt, params, lora_request=lora_request)
        self.engine.add(request, request_id)
        self._states[request_id] = RequestState(request_id, request)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        for each in [request_ids] if isinstance(request_ids, str) else request_ids:
            self.engine.abort(each)
            self._states.pop(each, None)

    def step(self) -> list[RequestOutput]:
        """An output for each request that has something new, as its `output_kind` says."""
        moved = {}
        for delta in self.engine.step():
            state = moved[delta.request_id] = self._states[delta.request_id]
            state.add(delta)
            if delta.finished:
                del self._states[delta.request_id]
        return [state.take() for state in moved.values() if state.finished or state.streams]

    def has_unfinished_requests(self) -> bool:
        return bool(self.engine.unfinished)

    def get_num_unfinished_requests(self) -> int:
        return self.engine.unfinished

    def get_tokenizer(self) -> ScriptTokenizer:
        return ScriptTokenizer(self.engine.tokenizer)

    def reset_prefix_cache(self) -> bool:
        return self.engine.reset_prefix_cache()
