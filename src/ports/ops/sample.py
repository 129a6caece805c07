"""The sampling op: from a row of logits to a token and its log-probabilities."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import attrs

from ..program import Command
from .name import OpName

if TYPE_CHECKING:
    from torch import Tensor

NO_TOKEN = -1


@attrs.frozen(kw_only=True, eq=False)
class SampleSettings:
    """One entry for each row of logits, except the three `edit_` lists and `masks`.

    In order, a row's logits are edited, masked, and turned into weights
    `exp((logit - max) / temperature)`. Weights below `min_p` are dropped, then those below the
    `top_k`th, then those outside the smallest set that holds `top_p` of what is left; ties at a
    cut are kept. The token is the first, by id, at which the running sum passes `uniform` times
    the total. Temperature 0 takes the first of the largest logits.
    """

    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    uniform: Tensor
    """These four are float32, and the six below int32."""
    top_k: Tensor
    """0 keeps every token."""
    logprobs: Tensor
    """How many of the likeliest tokens to report, or -1 for no log-probabilities at all."""
    target: Tensor
    """A token to score in place of sampling, or `NO_TOKEN`."""
    masked: Tensor
    """1 where the row of `masks` applies."""
    edit_starts: Tensor
    edit_counts: Tensor
    edit_tokens: Tensor
    """int32, distinct within a row's range."""
    edit_penalties: Tensor
    """float32: divides a positive logit and multiplies a negative one."""
    edit_biases: Tensor
    """float32: is then added. It may be minus infinity."""
    masks: Tensor
    """int32 [rows, ceil(vocabulary / 32)]: bit `t % 32` of word `t // 32` allows token `t`."""


@attrs.frozen(kw_only=True, eq=False)
class SampleResults:
    """Log-probabilities are those of the unedited logits, over the whole row."""

    tokens: Tensor
    """int32 [rows]. `NO_TOKEN` if a logit is not finite or no token is allowed."""
    logprobs: Tensor
    """float32 [rows]"""
    ranks: Tensor
    """int32 [rows]: one more than the number of likelier tokens."""
    top_tokens: Tensor
    """int32 [rows, most logprobs], likeliest first; of equals, the lowest id first."""
    top_logprobs: Tensor


class SampleOp(Protocol):
    def bind(
        self, logits: Tensor, settings: SampleSettings, results: SampleResults, *, vocabulary: int
    ) -> Command:
        """Samples `shape.samples` rows of float32 `logits`, which it leaves as they are.

        Ids from `vocabulary` up are padding: never sampled, ranked above a token, or listed.
        """


SAMPLE = OpName[SampleOp]("sample")
