"""From a request's deltas to the outputs that `AsyncLLM` and `LLMEngine` give."""

import attrs

from ..domain import CompletionOutput, OutputDelta, RequestOutput
from ..domain.requests.sampling import RequestOutputKind
from ..engine import Request


class RequestState:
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

    @property
    def streams(self) -> bool:
        return self._params.output_kind is not RequestOutputKind.FINAL_ONLY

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
