from collections.abc import Sequence
from enum import Enum

from torch import Tensor

from ....domain import AttentionSpec, ExpertsSpec
from ....ports import LayerCache, Norm
from .packing import Layer

LANES: int
PANEL: int

def usable_isas() -> list[str]: ...
def bfloat16_variants() -> dict[str, str]: ...
def riscv_vectors() -> tuple[int, bool]:
    """On RISC-V only: VLEN, or 0 without RVV 1.0, and whether there is the 0.7 draft instead."""

class Activation(Enum):
    SILU = ...
    GELU_TANH = ...

class Program:
    def run(self, shape: tuple[int, int, int], interruptible: bool, /) -> None: ...

class Executor:
    def __init__(self, isa: str, threads: int, /) -> None: ...
    def join(self, programs: Sequence[Program], /) -> Program: ...
    def bind(
        self, name: str, tensors: dict[str, Tensor], numbers: dict[str, float], /
    ) -> Program: ...
    def pack(self, rows: Tensor, into: Layer, plain: bool, /) -> Program: ...
    def pack_groups(self, tensors: dict[str, Tensor], into: Layer, /) -> Program: ...
    def embed(self, tokens: Tensor, table: Tensor, out: Tensor, /) -> Program: ...
    def embed_packed(self, tokens: Tensor, table: Layer, out: Tensor, /) -> Program: ...
    def linear(
        self,
        layers: Sequence[Layer],
        gate: Activation | None,
        x: Tensor,
        out: Tensor,
        norm: Norm | None,
        residual: Tensor | None,
        rows: Tensor | None,
        /,
    ) -> Program: ...
    def experts(
        self,
        spec: ExpertsSpec,
        layers: Sequence[tuple[Layer, ...]],
        bias: Tensor | None,
        scales: Tensor | None,
        x: Tensor,
        logits: Tensor,
        out: Tensor,
        norm: Norm | None,
        /,
    ) -> Program: ...
    def extremes(self, layer: Layer, x: Tensor, out: Tensor, /) -> Program: ...
    def sums(self, layer: Layer, x: Tensor, extremes: Tensor, out: Tensor, /) -> Program: ...
    def finish(
        self, layer: Layer, sums: Tensor, extremes: Tensor, out: Tensor, residual: Tensor | None, /
    ) -> Program: ...
    def store(
        self,
        spec: AttentionSpec,
        cache: LayerCache,
        batch: dict[str, Tensor],
        qkv: Tensor,
        rope: Tensor,
        query_norm: Norm | None,
        key_norm: Norm | None,
        /,
    ) -> Program: ...
    def attend(
        self,
        spec: AttentionSpec,
        cache: LayerCache,
        batch: dict[str, Tensor],
        queries: Tensor,
        out: Tensor,
        /,
    ) -> Program: ...
    def sample(
        self,
        logits: Tensor,
        settings: dict[str, Tensor],
        results: dict[str, Tensor],
        vocabulary: int,
        /,
    ) -> Program: ...
