"""Checking and tokenising what a pooling model is asked."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from ...domain.checks import as_list, brief
from ...domain.errors import RequestError, naming_prompt
from ...domain.model.pooling import PoolingSpec, PoolingType, Task
from ...domain.model.spec import ModelSpec
from ...domain.requests.pooling import PoolingParams, cannot
from ...ports import PairTokenizer, Tokenizer
from .pair_prompt import TURN_END, qwen_prompt, templated_prompt
from .results import Finish, cosines, embeddings, scores
from .tokens import Room, leading_tokens, longest_first

Watch = Callable[[int], None]
"""Hears how many tokens have been read so far. It may raise, to stop the reading."""
_LONGEST_ENDING = 256


class PoolingSequence(NamedTuple):
    token_ids: array[int]
    second: int
    """Where the tokens of type 1 begin."""
    pooled: range


@attrs.frozen(eq=False)
class PoolingRequest:
    sequences: Sequence[PoolingSequence]
    finish: Finish
    parts: Sequence[tuple[int, ...]]
    """The sequences that each result comes from."""

    @property
    def tokens(self) -> int:
        return sum(len(sequence.token_ids) for sequence in self.sequences)

    def token_ids(self, result: int) -> list[int]:
        return [token for part in self.parts[result] for token in self.sequences[part].token_ids]


@attrs.frozen
class PoolingReader:
    _model: ModelSpec
    _spec: PoolingSpec
    _max_model_len: int
    _tokenizer: Tokenizer | None

    def embeddings(
        self, prompts: Sequence[object], params: PoolingParams, watch: Watch = lambda tokens: None
    ) -> PoolingRequest:
        """Each prompt is a text, token ids, or a dict of either, as in `generate`."""
        if self._spec.task is not Task.EMBED:
            raise cannot(self._model, "embed text")
        room = self._room(params)
        sequences = _gather(
            self._singles(prompts, self._prompt(params), params, room), prompts, watch
        )
        normalize = self._activates(params, params.normalize)
        finish = functools.partial(embeddings, self._dimensions(params), normalize)
        return PoolingRequest(sequences, finish, [(at,) for at in range(len(sequences))])

    def scores(
        self,
        queries: Sequence[object],
        documents: Sequence[object],
        params: PoolingParams,
        chat_template: str | None = None,
        watch: Watch = lambda tokens: None,
    ) -> PoolingRequest:
        """One query goes with every document, and several each with its own."""
        room, prompt, count = self._room(params), self._prompt(params), len(documents)
        if len(queries) not in (1, count):
            raise RequestError(
                f"There are {len(queries)} queries and {count} documents. Give one query, or one "
                "for each document."
            )
        owners = range(count) if len(queries) == count else [0] * count
        if self._spec.task is Task.EMBED:
            first = _gather(self._singles(queries, prompt, params, room), queries, watch)
            unnamed = self._prompt(PoolingParams())
            second = _gather(self._singles(documents, unnamed, params, room), documents, watch)
            pairs = [(owner, len(first) + at) for at, owner in enumerate(owners)]
            finish = functools.partial(cosines, self._dimensions(params), pairs)
            return PoolingRequest([*first, *second], finish, pairs)
        if params.dimensions is not None:
            raise RequestError("A reranker gives one number. Leave out dimensions.")
        asked, given = self._texts(queries), self._texts(documents)
        if self._spec.causal or self._spec.use_chat_template or chat_template:
            texts = ((asked[owner], text) for owner, text in zip(owners, given, strict=True))
            read = self._prompted_pairs(texts, prompt, chat_template, room)
        else:
            read = self._pairs([prompt + query for query in asked], owners, given, room)
        finish = functools.partial(scores, self._activates(params))
        return PoolingRequest(
            _gather(read, documents, watch), finish, [(at,) for at in range(count)]
        )

    def _singles(
        self, prompts: Sequence[object], prompt: str, params: PoolingParams, room: Room
    ) -> Iterator[PoolingSequence]:
        contents = [_content(each, at, len(prompts)) for at, each in enumerate(prompts)]
        texts = [prompt + each for each in contents if isinstance(each, str)]
        encoded = self._encoded(texts, room)
        before, after = self._pair_tokenizer.wrapping if texts else ([], [])
        if not params.add_special_tokens:
            before = after = []
        skipped = 0
        if texts and prompt and not self._spec.include_prompt:
            skipped = len(before) + len(next(self._encoded([prompt], room)))
        for content in contents:
            if isinstance(content, str):
                ids = next(encoded)
                kept = ids[: room.beside(len(before) + len(after), len(ids))]
                yield self._sequence([*before, *kept, *after], skipped=skipped)
            else:
                yield self._sequence(self._checked_ids(content, room))

    def _pairs(
        self, queries: Sequence[str], owners: Iterable[int], documents: Sequence[str], room: Room
    ) -> Iterator[PoolingSequence]:
        before, between, after, typed = self._pair_tokenizer.pair_wrapping
        typed = typed and self._spec.token_types > 1
        specials = len(before) + len(between) + len(after)
        asked = [array("i", ids) for ids in self._encoded(queries, room)]
        for owner, document in zip(owners, self._encoded(documents, room), strict=True):
            query = asked[owner]
            kept = room.beside(specials, len(query) + len(document))
            first, second = longest_first(len(query), len(document), kept)
            head = [*before, *query[:first], *between]
            yield self._sequence([*head, *document[:second], *after], len(head) if typed else None)

    def _prompted_pairs(
        self, pairs: Iterable[tuple[str, str]], instruction: str, template: str | None, room: Room
    ) -> Iterator[PoolingSequence]:
        """The model answers after the turn's end, so a cut keeps that."""
        tokenizer = self._pair_tokenizer
        write: Callable[[str, str, str], str] = qwen_prompt
        if template or self._spec.use_chat_template:
            write = functools.partial(templated_prompt, tokenizer, template)
        for query, document in pairs:
            text = write(instruction, query, document)
            ids = next(self._encoded([text], room))
            if len(ids) > room.tokens:
                _, found, rest = text[-_LONGEST_ENDING:].rpartition(TURN_END)
                ending = next(self._encoded([found + rest], room)) if found else []
                ids = ids[: room.beside(len(ending), len(ids) - len(ending))] + ending
            yield self._sequence(ids)

    def _sequence(
        self, ids: Sequence[int], second: int | None = None, skipped: int = 0
    ) -> PoolingSequence:
        if not (length := len(ids)):
            raise RequestError("The input is empty. Give at least one token.")
        if max(ids) >= self._model.vocab_size:
            raise RequestError("The tokenizer has a token that the model lacks. Use its own.")
        pooled = {
            PoolingType.MEAN: range(min(skipped, length - 1), length),
            PoolingType.CLS: range(1),
            PoolingType.LAST: range(length - 1, length),
        }[self._spec.pooling_type]
        return PoolingSequence(array("i", ids), length if second is None else second, pooled)

    def _checked_ids(self, given: list[object], room: Room) -> list[int]:
        """They are taken as they are. A cut keeps the special tokens that close them."""
        ids = [token for token in given if type(token) is int]
        if len(ids) < len(given) or (
            ids and not 0 <= min(ids) <= max(ids) < self._model.vocab_size
        ):
            raise RequestError(
                f"Token ids are whole numbers from 0 to {self._model.vocab_size - 1}, from the "
                "model's own tokenizer. LangChain sends tiktoken's, unless it is given "
                "check_embedding_ctx_length=False."
            )
        after = self._tokenizer.wrapping[1] if isinstance(self._tokenizer, PairTokenizer) else []
        after = after if ids[len(ids) - len(after) :] == after else []
        return ids[: room.beside(len(after), len(ids) - len(after))] + after

    def _encoded(self, texts: Sequence[str], room: Room) -> Iterator[list[int]]:
        if texts:
            lowered = [text.lower() for text in texts] if self._spec.do_lower_case else texts
            yield from leading_tokens(self._pair_tokenizer, lowered, room)

    def _texts(self, prompts: Sequence[object]) -> list[str]:
        contents = [_content(each, at, len(prompts)) for at, each in enumerate(prompts)]
        texts = [each for each in contents if isinstance(each, str)]
        if len(texts) < len(contents):
            raise RequestError("A reranker takes texts, and not token ids.")
        return texts

    @property
    def _pair_tokenizer(self) -> PairTokenizer:
        if not isinstance(self._tokenizer, PairTokenizer):
            raise RequestError("The model has no tokenizer.json. Give --tokenizer, or token ids.")
        return self._tokenizer

    def _room(self, params: PoolingParams) -> Room:
        if not isinstance(params, PoolingParams):
            raise RequestError(f"pooling_params must be one PoolingParams, not {brief(params)}.")
        params.check()
        cut, most = params.truncate_prompt_tokens, self._max_model_len
        if cut and cut > most:
            raise RequestError(
                f"truncate_prompt_tokens is {cut}, and max_model_len {most}. Use -1."
            )
        return Room(cut if cut and cut > 0 else most, truncates=cut is not None)

    def _prompt(self, params: PoolingParams) -> str:
        name, prompts = params.prompt_name or self._spec.default_prompt_name, self._spec.prompts
        if params.instruction is not None or name is None:
            return params.instruction or ""
        if name not in prompts:
            raise RequestError(
                f"The model has no prompt {brief(name)}. It has {', '.join(prompts) or 'none'}; "
                "instruction gives one of your own."
            )
        return prompts[name]

    def _dimensions(self, params: PoolingParams) -> int | None:
        if (params.dimensions or 0) > (width := self._model.hidden_size):
            raise RequestError(f"dimensions is {params.dimensions}, and the model has {width}.")
        return params.dimensions or self._spec.dimensions

    def _activates(self, params: PoolingParams, otherwise: bool | None = None) -> bool:
        wishes = (params.use_activation, otherwise, self._spec.use_activation)
        return next(wish for wish in wishes if wish is not None)


def _content(prompt: object, index: int, count: int) -> str | list[object]:
    if isinstance(prompt, str):
        return prompt
    content = prompt
    if isinstance(prompt, Mapping):
        keys = prompt.keys() - {"cache_salt"}
        content = prompt[keys.pop()] if keys in ({"prompt"}, {"prompt_token_ids"}) else None
    if (found := content if isinstance(content, str) else as_list(content)) is None:
        with naming_prompt(index, count):
            raise RequestError(
                "An input is a text, or a dict with prompt or prompt_token_ids, "
                f"not {brief(prompt)}."
            )
    return found


def _gather(
    sequences: Iterator[PoolingSequence], inputs: Sequence[object], watch: Watch
) -> list[PoolingSequence]:
    gathered: list[PoolingSequence] = []
    tokens = 0
    try:
        for sequence in sequences:
            watch(tokens := tokens + len(sequence.token_ids))
            gathered.append(sequence)
    except RequestError as error:
        if error.index is None and len(inputs) > 1:
            error.index = len(gathered)
        raise
    return gathered
