"""`/v1/completions`."""

import bisect
from collections.abc import Mapping, Sequence
from typing import cast

import attrs

from ...domain import OutputDelta, SamplingParams
from ...domain.errors import naming_prompt
from ...domain.requests.outputs import TokenLogprobs
from ...engine import Request
from ..http.errors import ApiError
from ..job import Job
from ..prompts import PromptReader
from ..schema import JsonObject
from ..settings import MAX_COMPLETIONS
from .choices import ChoicesWriter, envelope
from .embeds import decode_embeds
from .logprobs import LogprobWriter, prompt_logprobs
from .offsets import TextOffsets, echo_offsets
from .requests import fitted_request, requested_structure
from .schema import CompletionBody


def completion_job(body: CompletionBody, reader: PromptReader) -> Job:
    prompts = _prompts(body)
    limit = body.length_limit
    if limit is None and "max_tokens" not in reader.settings.sampling_overrides:
        limit = SamplingParams().max_tokens
    prompt_only = body.echo and limit == 0
    scores_prompt = body.echo and body.prompt_logprobs is None
    params = reader.params(
        body,
        max_tokens=1 if prompt_only else limit,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if scores_prompt else body.prompt_logprobs,
        structured_outputs=requested_structure(body),
    )
    requests = []
    for index, given in enumerate(prompts):
        with naming_prompt(index, len(prompts)):
            requests.append(fitted_request(given, params, body, reader))
        reader.check_scores(params, copies=body.n)
    writers: list[_Writer] = []
    tokenizer = reader.engine.tokenizer
    scores = LogprobWriter(tokenizer, as_ids=body.return_tokens_as_token_ids)
    for request in requests:
        reader.client.check_present()
        prompt = _Prompt(request, _echo(request, reader) if body.echo else "")
        if body.echo and body.logprobs is not None:
            prompt.offsets = echo_offsets(tokenizer, request.token_ids, prompt.echo)
        known = request.real_ids
        for _ in range(body.n):
            offsets = TextOffsets(tokenizer, known, len(prompt.echo), request.hidden)
            writers.append(_Writer(len(writers), body, prompt, scores, offsets, prompt_only))
    around = envelope("cmpl", "text_completion", reader.model_name(body))
    return Job(
        body=body,
        requests=requests,
        writer=ChoicesWriter(body, requests, writers, around, counts_completions=not prompt_only),
        shows_prompt=body.shows_prompt,
        counts_completions=not prompt_only,
    )


def _prompts(body: CompletionBody) -> Sequence[str | list[int] | Mapping[str, object]]:
    given, ranges = body.prompt_embeds or body.prompt, body.bidirectional_ranges
    if given is None:
        raise ApiError(400, "prompt: Field required.", "prompt")
    several = isinstance(given, list) and given and not isinstance(given[0], int)
    prompts = cast(Sequence[str | list[int]], given if several else [given])
    if len(prompts) * body.n > MAX_COMPLETIONS:
        raise ApiError(
            400, f"The prompts times n come to over {MAX_COMPLETIONS}. Split them up.", "prompt"
        )
    if ranges and len(prompts) > 1:
        raise ApiError(400, "bidirectional_ranges fit one prompt. Send each apart.", "prompt")
    extra: JsonObject = {"bidirectional_ranges": ranges} if ranges else {}
    if (mixed := body.prompt_is_token_ids) is not None:
        if not body.prompt_embeds or len(prompts) > 1 or body.prompt is None:
            needs = "one prompt_embeds, and as many token ids in prompt"
            raise ApiError(400, f"prompt_is_token_ids needs {needs}.", "prompt_embeds")
        extra |= {"prompt_token_ids": body.prompt, "prompt_is_token_ids": mixed}
    if body.prompt_embeds:
        if body.echo or (body.prompt and mixed is None):
            raise ApiError(400, "With prompt_embeds, leave out prompt and echo.", "prompt_embeds")
        return [{"prompt_embeds": decode_embeds(str(text)), **extra} for text in prompts]
    if ranges:
        return [
            {"prompt" if isinstance(each, str) else "prompt_token_ids": each, **extra}
            for each in prompts
        ]
    return prompts


def _echo(request: Request, reader: PromptReader) -> str:
    tokenizer = reader.engine.tokenizer
    return request.text or (tokenizer.decode(request.token_ids) if tokenizer else "")


@attrs.define
class _Prompt:
    """Shared by a prompt's choices. Its scores come with the first, which the others wait for."""

    request: Request
    echo: str
    offsets: Sequence[int] = ()
    scores: Sequence[TokenLogprobs | None] = ()


@attrs.define
class _Writer:
    index: int
    body: CompletionBody
    prompt: _Prompt
    scores: LogprobWriter
    offsets: TextOffsets
    prompt_only: bool
    started: bool = False
    length: int = 0
    """Of the text so far."""
    unsent: list[tuple[int, int, TokenLogprobs | None]] = attrs.Factory(list)
    """The offset, id and scores of tokens past that, which a stop string may yet remove."""

    def write(self, delta: OutputDelta) -> JsonObject | None:
        body = self.body
        if self.prompt_only:
            delta = attrs.evolve(
                delta, text="", token_ids=[], logprobs=[], finish_reason="length", stop_reason=None
            )
        choice: JsonObject = {
            "index": self.index,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if not self.started:
            self.started, prompt = True, self.prompt
            prompt.scores = delta.prompt_logprobs or prompt.scores
            if body.echo:
                choice["text"] = prompt.echo + delta.text
                if body.logprobs is not None:
                    echoed = (prompt.offsets, prompt.request.token_ids, prompt.scores)
                    self.unsent += zip(*echoed, strict=True)
            if body.prompt_logprobs is not None:
                choice["prompt_logprobs"] = prompt_logprobs(prompt.scores)
            if body.return_token_ids:
                choice["prompt_token_ids"] = prompt.request.real_ids
        if body.logprobs is not None:
            self.length += len(choice["text"])
            choice["logprobs"] = self._logprobs(delta)
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _logprobs(self, delta: OutputDelta) -> JsonObject:
        offsets = map(self.offsets.place, delta.token_ids)
        self.unsent += zip(offsets, delta.token_ids, delta.logprobs or (), strict=True)
        count = len(self.unsent)
        if not delta.finish_reason:
            count = bisect.bisect(self.unsent, self.length, key=lambda each: each[0])
        sent, self.unsent = self.unsent[:count], self.unsent[count:]
        return self.scores.for_completion(
            [token for _, token, _ in sent],
            [step for _, _, step in sent],
            [min(offset, self.length) for offset, _, _ in sent],
        )
