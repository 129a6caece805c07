"""What an architecture is: a config reader, a weight loader and a list of commands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import attrs

from ..domain.json_fields import Fields
from ..domain.model.spec import ModelSpec
from ..domain.planning.plan import Plan
from ..ports import AttentionBackend, AttentionBatch, Command, Runtime
from .loading.weights import WeightLoader

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(kw_only=True, eq=False)
class Binding:
    """The kernels and fixed buffers that a model binds its commands to."""

    plan: Plan
    runtime: Runtime
    tokens: Tensor
    batch: AttentionBatch
    cache_planes: Sequence[Mapping[str, Tensor]]
    sample_rows: Tensor
    """The rows of the last hidden state that the output head runs on."""
    logits: Tensor

    @property
    def attention(self) -> AttentionBackend:
        return self.runtime.attention[self.plan.attention_backend]

    def buffer(self, width: int) -> Tensor:
        """A new [tokens, width] buffer. Its width counts towards `ModelSpec.activation_width`."""
        shape = (self.plan.limits.tokens, width)
        return self.runtime.device.zeros(shape, self.plan.activation_dtype)


class ModelCommands(NamedTuple):
    body: Sequence[Command]
    """From tokens to the last hidden state."""
    head: Sequence[Command]
    """From its selected rows to logits. It may run several times after one body."""


class Model(Protocol):
    def bind(self, binding: Binding) -> ModelCommands: ...


class Architecture(Protocol):
    @property
    def spec(self) -> ModelSpec: ...

    def load(self, weights: WeightLoader) -> Model: ...


ArchitectureReader = Callable[[Fields], Architecture]
"""Reads a `config.json`. It must not import torch, so that planning stays quick."""
