"""What planning needs to know about a model. All of it comes from `config.json`."""

import math
from enum import StrEnum

import attrs

from ..dtypes import DType
from .experts import ExpertsSpec
from .quantization import UNQUANTIZED, Quantization


class AttentionKind(StrEnum):
    DENSE = "dense attention"
    MLA = "MLA"
    SPARSE_MLA = "sparse MLA"


@attrs.frozen
class AttentionSpec:
    """One layer's attention. A token sees the last `window` positions, its own included."""

    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    scale: float = attrs.field()

    @scale.default
    def _inverse_root(self) -> float:
        return 1 / math.sqrt(self.head_size)


@attrs.frozen(kw_only=True)
class Split:
    """How tensor parallelism deals a layer out to the ranks."""

    inputs: bool = False
    """False if each rank keeps some outputs to itself. True for the layer that reads those."""
    head_size: int | None = None
    """The share is of whole heads of this size, and not just any run."""


@attrs.frozen
class LinearSpec:
    """A linear layer, under its name in the checkpoint."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    split: Split | None = None
    """With None, every rank holds all of it."""


@attrs.frozen(kw_only=True)
class ModelSpec:
    architecture: str
    dtype: DType
    vocab_size: int
    hidden_size: int
    max_positions: int
    attention: tuple[AttentionSpec, ...]
    linears: tuple[LinearSpec, ...]
    head: LinearSpec
    tied_embeddings: bool
    norm_parameters: int
    """Those kept in float32: of the norms, and of any routers."""
    activation_width: int
    """Values that one token takes in the buffers between ops."""
    kind: AttentionKind = AttentionKind.DENSE
    experts: ExpertsSpec | None = None
    """Of the layers that route. `linears` lists each expert's three layers too."""
    prefix_lm: bool = False
    quantization: Quantization = UNQUANTIZED
    fp8_cache: bool = False
    """Whether the checkpoint was calibrated for an fp8 KV cache."""
