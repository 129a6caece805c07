"""Prompts given as embeddings, and ranges of a prompt whose tokens attend to each other."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import attrs
import numpy as np

from ...domain.cache.keys import CacheKey
from ...domain.checks import as_list, brief, whole_number
from ...domain.errors import RequestError
from ...domain.requests.context import ContextLengthError
from ...ports import StepShape

if TYPE_CHECKING:
    from torch import Tensor

Rows: TypeAlias = "np.ndarray[tuple[int, ...], np.dtype[np.float32]]"
Flags: TypeAlias = "np.ndarray[tuple[int, ...], np.dtype[np.bool_]]"
Ranges = tuple[tuple[int, int], ...]


@attrs.frozen(eq=False)
class PromptEmbeds:
    rows: Rows
    """[prompt tokens, hidden size]"""
    given: Flags
    """Where a row stands in for the token's own embedding."""


def read_embeds(prompt: Mapping[str, object], width: int, longest: int) -> PromptEmbeds:
    """Copies them, so that the caller may reuse its tensor."""
    import torch

    given = prompt["prompt_embeds"]
    try:
        rows = torch.tensor(given) if isinstance(given, np.ndarray) else given
    except (TypeError, ValueError):
        rows = None
    if not isinstance(rows, torch.Tensor) or not rows.is_floating_point():
        raise RequestError(
            f"prompt_embeds must be a tensor or array of floats, not {brief(given)}."
        )
    if rows.dim() == 3 and len(rows) == 1:
        rows = rows[0]
    if rows.dim() == 2 and len(rows) > longest:
        raise ContextLengthError(
            longest + 1,
            len(rows),
            f"prompt_embeds has {len(rows)} tokens, and the answer needs at least one.",
        )
    if rows.dim() != 2 or rows.shape[1] != width or not len(rows):
        raise RequestError(
            f"prompt_embeds has shape {list(rows.shape)}. Give [tokens, {width}], with 1 to "
            f"{longest} tokens: max_model_len includes the answer."
        )
    rows = rows.detach().to("cpu", torch.float32, copy=True).contiguous()
    flags = _given_rows(prompt, len(rows))
    if not np.isfinite(rows.numpy()).all(1)[flags].all():
        raise RequestError("prompt_embeds holds a value that is not finite. Check what made it.")
    return PromptEmbeds(rows.numpy(), flags)


def _given_rows(prompt: Mapping[str, object], count: int) -> Flags:
    if ("prompt_token_ids" in prompt) != ("prompt_is_token_ids" in prompt):
        raise RequestError(
            "To mix prompt_embeds with tokens, give both prompt_token_ids and prompt_is_token_ids."
        )
    flags = as_list(prompt.get("prompt_is_token_ids", [False] * count))
    if flags is None or len(flags) != count or not all(type(flag) is bool for flag in flags):
        raise RequestError(f"prompt_is_token_ids must be {count} booleans, one for each embedding.")
    return ~np.array(flags, dtype=np.bool_)


def read_ranges(value: object, length: int, widest: int) -> Ranges:
    """In order, and without those of one token, which change nothing."""
    pairs = as_list(() if value is None else value)
    listed = [as_list(pair) or [] for pair in pairs or ()]
    if pairs is None or any(len(pair) != 2 for pair in listed):
        raise RequestError(f"bidirectional_ranges is a list of [start, end], not {brief(value)}.")
    ranges = []
    for first, last in listed:
        start = whole_number("The start of a range", first, 0, length - 1, RequestError)
        end = whole_number("The end of a range", last, start + 1, length, RequestError)
        if end - start > widest:
            raise RequestError(
                f"The range [{start}, {end}] must run in one step, which holds {widest} tokens. "
                f"Run with --max-num-batched-tokens {end - start}."
            )
        ranges.append((start, end))
    ranges.sort()
    for before, after in itertools.pairwise(ranges):
        if after[0] < before[1]:
            raise RequestError(f"The ranges {list(before)} and {list(after)} overlap. Join them.")
    return tuple((start, end) for start, end in ranges if end - start > 1)


def cache_keys(
    ids: Sequence[CacheKey], embeds: PromptEmbeds | None, ranges: Ranges
) -> tuple[CacheKey, ...]:
    """What each token's keys and values depend on, besides the tokens before it."""
    keys: list[CacheKey] = list(ids)
    if embeds is not None:
        for position in np.flatnonzero(embeds.given).tolist():
            keys[position] = hashlib.sha256(embeds.rows[position].data).digest()
    for start, end in ranges:
        keys[start] = b"range" + hashlib.sha256(repr(keys[start:end]).encode()).digest()
    return tuple(keys)


@attrs.frozen(eq=False)
class PutEmbeddings:
    """The command that writes the given rows over the tokens' own."""

    capturable = True
    _rows: Tensor
    _given: Tensor
    _out: Tensor

    def run(self, shape: StepShape) -> None:
        rows, given, out = (each[: shape.tokens] for each in (self._rows, self._given, self._out))
        out.copy_(rows.where(given[:, None] != 0, out))
