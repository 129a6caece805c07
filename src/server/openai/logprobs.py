"""Log-probabilities in the formats of the two routes. Long lists are made as they are written."""

from collections.abc import Iterator, Sequence

from ...domain.requests.outputs import Logprob, TokenLogprobs
from ...ports import OpenTokenizer, Tokenizer
from ..schema import JsonObject


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None, *, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids or tokenizer is None

    def for_chat(self, steps: Sequence[TokenLogprobs], top: int) -> JsonObject:
        return {"content": (self._chat_step(step, top) for step in steps)}

    def for_completion(
        self, tokens: Sequence[int], steps: Sequence[TokenLogprobs | None], offsets: list[int]
    ) -> JsonObject:
        """A step is None for a prompt's first token, which nothing predicts."""
        names = [
            self._name(token, step[token].decoded_token if step else self._decode(token))
            for token, step in zip(tokens, steps, strict=True)
        ]
        return {
            "tokens": names,
            "token_logprobs": [
                step[token].logprob if step else None
                for token, step in zip(tokens, steps, strict=True)
            ],
            "top_logprobs": (self._by_name(step) if step else None for step in steps),
            "text_offset": offsets,
        }

    def _chat_step(self, step: TokenLogprobs, top: int) -> JsonObject:
        likeliest = sorted(step.items(), key=lambda item: -item[1].logprob)[:top]
        others = [self._entry(*item) for item in likeliest]
        return self._entry(*next(iter(step.items()))) | {"top_logprobs": others}

    def _decode(self, token: int) -> str:
        return self._tokenizer.decode([token]) if self._tokenizer else ""

    def _name(self, token: int, text: str) -> str:
        return f"token_id:{token}" if self._as_ids else text

    def _by_name(self, step: TokenLogprobs) -> dict[str, float]:
        # Parts of characters all read as U+FFFD. The likeliest is written last, and stays.
        ordered = sorted(step.items(), key=lambda item: item[1].logprob)
        named = {self._name(token, each.decoded_token): each.logprob for token, each in ordered}
        return dict(sorted(named.items(), key=lambda item: -item[1]))

    def _entry(self, token: int, score: Logprob) -> JsonObject:
        text = score.decoded_token
        raw = text.encode()
        if "\ufffd" in text and isinstance(self._tokenizer, OpenTokenizer):
            raw = self._tokenizer.fragment(token)
        return {"token": self._name(token, text), "logprob": score.logprob, "bytes": list(raw)}


def prompt_logprobs(steps: Sequence[TokenLogprobs | None] | None) -> Iterator[JsonObject | None]:
    """vLLM's own format, keyed by token id."""
    return (
        {str(token): _fields(score) for token, score in step.items()} if step else None
        for step in steps or ()
    )


def _fields(score: Logprob) -> JsonObject:
    return {"logprob": score.logprob, "rank": score.rank, "decoded_token": score.decoded_token}
