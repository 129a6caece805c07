"""What planning needs to know about a model. All of it comes from `config.json`."""

import math
from enum import StrEnum

import attrs

from ..dtypes import DType
from .experts import ExpertsSpec
from .pooling import PoolingSpec
from .quantization.schemes import UNQUANTIZED, Quantization
from .state import StateSpec
from .vision import VisionSpec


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
    softcap: float | None = None
    """Each scaled score becomes `softcap * tanh(score / softcap)`."""
    sinks: bool = False
    """Each head has a learnt score that joins every softmax, and has no value."""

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
    expert: str | None = None
    """For an expert's layers, the name of its last one, whose scales a share must keep to."""
    place: tuple[int, int] = (0, 1)
    """That expert's number, and how many its mixture has."""
    tiles: int = 1
    """GGUF deals a key head's value heads out to this many tiles. A rank has a run of each."""


@attrs.frozen
class LinearSpec:
    """A linear layer, under its name in the checkpoint."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    split: Split | None = None
    """With None, every rank holds all of it."""
    stacked: tuple[int, int] | None = None
    """Its first row in a tensor that holds several layers, and that tensor's rows."""
    head_order: tuple[int, ...] = ()
    """The order that each head's outputs are loaded in, if it is not the stored one."""
    idle: bool = False
    """It is an expert's, past the number of experts that one token chooses."""
    runs: int = 1
    """That tensor holds its layers this many times over, with an equal share of each every time."""


@attrs.frozen
class MatmulSpec:
    """The layers of one input, which one op computes."""

    layers: tuple[LinearSpec, ...]
    gated: bool = False


@attrs.frozen(kw_only=True)
class Boundary:
    """How many of the graph's nodes, and of the model's items of each name, lie before a cut."""

    nodes: int = 0
    attention: int = 0
    states: int = 0
    linears: int = 0
    adaptable: int = 0
    tables: int = 0


@attrs.frozen(kw_only=True)
class ModelSpec:
    architecture: str
    dtype: DType
    vocab_size: int
    hidden_size: int
    max_positions: int
    attention: tuple[AttentionSpec, ...]
    """Of the layers that have a cache of their own."""
    states: tuple[StateSpec, ...] = ()
    """Of the recurrent ops, in the graph's order."""
    state_shares: int = 0
    """They can be split among any number of ranks that divides this."""
    linears: tuple[LinearSpec, ...]
    adaptable: tuple[MatmulSpec, ...] = ()
    """Those that a LoRA adapter may change, each whole."""
    embedding: str = "model.embed_tokens"
    """The table's name."""
    tables: tuple[LinearSpec, ...] = ()
    """Further tables, each with a row of `inputs` values for each of `outputs` tokens."""
    head: LinearSpec
    tied_embeddings: bool
    norm_parameters: int
    """Those kept in float32: of the norms, and of any routers and sinks."""
    activation_width: int
    """Values that one token takes in the buffers between ops."""
    ops: frozenset[str] = frozenset()
    """The names of the ops that its graph binds."""
    position_width: int = 0
    """float32 values that one position takes in the rope tables."""
    long_rope_after: int | None = None
    """A sequence that is longer takes other rope tables, at all of its positions."""
    spread_norm_width: int = 0
    """Of the widest norm over values that tensor parallelism spreads over the ranks."""
    overflows_float16: bool = False
    """Its activations are too large for float16."""
    kind: AttentionKind = AttentionKind.DENSE
    experts: frozenset[ExpertsSpec] = frozenset()
    """Of the layers that route. `linears` lists each expert's three layers too."""
    cuts: tuple[Boundary, ...] = ()
    """Where a pipeline's stage may start or end."""
    prefix_lm: bool = False
    vision: VisionSpec | None = None
    """With None, it reads only text."""
    quantization: Quantization = UNQUANTIZED
    fp8_cache: bool = False
    """Whether the checkpoint was calibrated for an fp8 KV cache."""
    pooling: PoolingSpec | None = None
    """Of a model that embeds or scores whole texts. It has no cache, and its head no outputs."""
