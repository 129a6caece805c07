"""One of a request's answers: its tokens so far, its text, and the rules that end it."""

from ...domain.errors import RequestError
from ...domain.requests.outputs import OutputDelta, TokenLogprobs
from ...domain.requests.stop import StopScanner
from ...domain.scheduling.sequence import TokenSequence
from ...domain.speculation.lookup import PromptLookup
from ...models.lora.adapter import Lora
from ...models.vision.vision import Floats
from ...ports import NO_TOKEN, Matcher, Tokenizer
from .detokenizer import Detokenizer
from .draws import Draws
from .lookahead import Constraints, Lookahead
from .model_rules import AnswerRules, ModelRules
from .reader import Request
from .token_filter import TokenFilter

_NOT_FINITE = "The model's logits are not finite. Check the weights, or try dtype float32."
_RULED_OUT = (
    "Every token is ruled out here, unless the logits are not finite. Loosen the grammar, "
    "allowed_token_ids, bad_words or min_tokens."
)
_MASKS_APART = 4
_Followed = bool | RequestError


class Completion(TokenSequence):
    lora: Lora | None

    def __init__(
        self,
        request_id: str,
        index: int,
        request: Request,
        *,
        seed: int,
        max_model_len: int,
        tokenizer: Tokenizer | None,
        rules: ModelRules | None,
    ) -> None:
        params, prompt = request.params, request.token_ids
        room = min(max_model_len, len(prompt) + (params.max_tokens or max_model_len))
        super().__init__(
            list(prompt), room, keys=request.cache_keys, ranges=request.ranges, group=request.group
        )
        self.message_ends = request.message_ends
        self.lora = request.lora
        self.request_id = request_id
        self.index = index
        self.params = params
        self.draws = Draws(seed, index)
        self.prompt_length = len(prompt)
        self.finished = False
        self.prompt_logprobs: list[TokenLogprobs | None] | None = None
        if params.prompt_logprobs is not None and index == 0:
            self.prompt_logprobs, self.reusable = [None], 0
        self.embeds, self.images = request.embeds, request.images
        self.image_rows: list[Floats] = []
        """Each image's embeddings. Until they are there, it is paused."""
        self.export, self.fetch = (request.export, request.fetch) if index == 0 else (None, None)
        if self.fetch is not None:
            # The last token always runs, and so does a prompt that is to be scored.
            self.offered = len(prompt) - 1 if self.reusable is None else 0
        self.lookup: PromptLookup | None = None
        self.ahead: list[Lookahead] = []
        """For each of its draft tokens, if it `follows_tokens`."""
        self.drafts_from = room if rules and rules.follows_tokens else len(prompt)
        self.scheduled_at = 0.0
        self.first_filter, self.filter = request.filter, request.filter and request.filter.copy()
        self.masked = bool(request.filter or rules)
        self.masks_apart_until = len(prompt) + _MASKS_APART
        """Its grammar shares no job with other requests' before it is this long."""
        self._masks_apart = _MASKS_APART
        self._ends, self.edits = request.ends, request.edits.copy()
        self._rules: AnswerRules | None = None
        if rules:
            own, structured = bool(params.min_tokens), self.matcher is not None
            self._rules = AnswerRules(
                rules, len(prompt), room, own_minimum=own, structured=structured
            )
            self.edits.set_model_biases(self._rules.biases(prompt))
        self._stops = StopScanner(
            params.stop or (),
            include_stop=params.include_stop_str_in_output,
            may_drop=self._may_drop if self.matcher else lambda tail: True,
        )
        self._tokenizer, self._hidden = tokenizer, request.hidden
        self._text: Detokenizer | None = None
        if tokenizer is not None:
            self._text = Detokenizer(tokenizer, request.real_ids, hidden=request.hidden)

    @property
    def matcher(self) -> Matcher | None:
        return self.filter.matcher if self.filter else None

    @property
    def follows_tokens(self) -> bool:
        """Whether each token changes the constraints on the next."""
        follows = (self.filter and self.filter.follows_tokens) or (
            self._rules and self._rules.follows_tokens
        )
        return self.params.has_penalties or bool(follows)

    def mask(self) -> int | None:
        """The tokens that may come next, as bits. None allows all."""
        return self.mask_of(self.filter)

    def packed_mask(self) -> bytes | memoryview | None:
        return self.filter.packed_mask() if self.filter and not self._rules else None

    def mask_of(self, token_filter: TokenFilter | None) -> int | None:
        asked = token_filter.mask() if token_filter else None
        if self._rules is None:
            return asked
        usual = self._rules.mask(self.tokens)
        # The request has its way where the model's rules would leave it nothing.
        return usual if asked is None else asked & usual or asked

    def constraints_at(self, position: int) -> Constraints:
        """On the token at that position, which may follow draft tokens."""
        drafted = position - len(self.tokens)
        return self.ahead[drafted - 1] if self.ahead and drafted > 0 else self

    def ends_on(self, token: int) -> bool:
        return token in self._ends

    def matcher_to_advance(self, token: int) -> Matcher | None:
        """Its matcher, if accepting that token would advance it."""
        matcher = self.matcher
        if matcher is None or (token in self._ends and matcher.accepting) or self._foresaw(token):
            return None
        return matcher

    def note_late_mask(self) -> None:
        """Each time, it takes longer for its grammar to be trusted again."""
        self._masks_apart *= _MASKS_APART
        self.masks_apart_until = len(self.tokens) + self._masks_apart

    def confirms(self, draft_token: int, position: int) -> bool:
        """Whether a draft was right up to that token. If so, the next one is now in flight."""
        if len(self.tokens) != position or self.tokens[-1] != draft_token:
            return False
        self.computed += 1
        self.in_flight += 1
        return True

    def accept(
        self, token: int, logprobs: TokenLogprobs | None, followed: _Followed = False
    ) -> OutputDelta:
        """Takes the token that a step sampled.

        Any `matcher_to_advance` has to take it first. `followed` is then True, or its refusal.
        """
        self.in_flight -= 1
        delta = OutputDelta(
            request_id=self.request_id,
            index=self.index,
            text="",
            token_ids=[],
            logprobs=None if self.params.logprobs is None else [],
            prompt_logprobs=self.prompt_logprobs,
            num_cached_tokens=self.cache_hits or 0,
            scheduled_at=self.scheduled_at,
        )
        self.prompt_logprobs = None
        if token == NO_TOKEN:
            delta.finish_reason = "error"
            delta.stop_reason = _RULED_OUT if self.filter else _NOT_FINITE
        else:
            self._extend(token, delta, followed)
            if logprobs is not None:
                delta.logprobs = [logprobs]
        if delta.finish_reason is not None:
            self.finished = True
        return delta

    def _foresaw(self, token: int) -> bool:
        """Whether its filter has been followed past that next token already, for a draft."""
        return bool(self.ahead) and self.ahead[0].token == token

    def _extend(self, token: int, delta: OutputDelta, followed: _Followed) -> None:
        params, rules, foreseen = self.params, self._rules, None
        if self.ahead and self._foresaw(token):
            foreseen = self.ahead.pop(0)
        else:
            self.ahead.clear()
        self.tokens.append(token)
        self.edits.count(token)
        if rules:
            self.edits.set_model_biases(rules.biases(self.tokens))
        delta.token_ids.append(token)
        # Until a structure is whole, a stop token is text like any other.
        ends = token in self._ends and not followed
        full = len(self.tokens) >= self.max_length
        if ends and full and rules and rules.forced(len(self.tokens) - 1) == token:
            delta.finish_reason = "length"
        elif ends:
            delta.finish_reason = "stop"
            delta.stop_reason = token if token in (params.stop_token_ids or ()) else None
        elif foreseen:
            self.filter = foreseen.filter
        elif self.filter:
            _follow(self.filter, token, delta, followed)
        if full and not delta.finish_reason:
            delta.finish_reason = "length"
        self._write(token if not ends or params.include_stop_str_in_output else None, delta)

    def _may_drop(self, tail: str) -> bool:
        return self.matcher is None or self.matcher.accepts_without(tail)

    def _write(self, token: int | None, delta: OutputDelta) -> None:
        if self._text is None or self._tokenizer is None:
            return
        if token is not None and not (delta.finish_reason or self.params.stop):
            delta.text = self._text.push(token)
            return
        stops = self._stops
        may_stop = len(self.tokens) - self.prompt_length > self.params.min_tokens
        may_stop &= delta.finish_reason != "error"
        if token is not None and token in self._hidden:
            delta.text = stops.feed(self._tokenizer.decode([token]), may_stop=may_stop, hidden=True)
        elif token is not None:
            delta.text = stops.feed(self._text.push(token), may_stop=may_stop)
        if delta.finish_reason and stops.matched is None:
            delta.text += stops.feed(self._text.flush(), may_stop=may_stop) + stops.flush()
        if stops.matched is not None:
            delta.finish_reason, delta.stop_reason = "stop", stops.matched


def _follow(token_filter: TokenFilter, token: int, delta: OutputDelta, followed: _Followed) -> None:
    if isinstance(followed, RequestError):
        delta.finish_reason, delta.stop_reason = "error", str(followed)
        return
    token_filter.advance(token, matcher=False)
    if token_filter.matcher and token_filter.matcher.complete:
        delta.finish_reason = "stop"
