"""Ops on a packed batch: whole sequences of any lengths, end to end, with no padding or cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from ...domain.dtypes import MODEL_DTYPES, DType
from ...domain.errors import HexinferError
from ...domain.model.spec import AttentionSpec
from ..program import Command
from .checks import check_apart, check_rows, check_tensor
from .name import OpName

if TYPE_CHECKING:
    from torch import Tensor


class VarlenAttentionOp(Protocol):
    def bind(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],
        spec: AttentionSpec,
        starts: Tensor,
        out: Tensor,
        *,
        causal: bool = False,
    ) -> Command:
        """Each token attends over all of its sequence or, if `causal`, up to itself.

        Sequence `s` of `shape.sequences` has rows `starts[s]` to `starts[s + 1]`, which are int32
        and may be equal. q and `out` are [tokens, heads * size], and k and v have the KV heads.
        """


class MeanPoolOp(Protocol):
    def bind(self, x: Tensor, firsts: Tensor, counts: Tensor, out: Tensor) -> Command:
        """`out[s]` is the mean of `counts[s]` rows from `firsts[s]` on, for `shape.sequences`.

        Both are int32, and a count is at least 1.
        """


VARLEN_ATTENTION = OpName[VarlenAttentionOp]("varlen_attention")
MEAN_POOL = OpName[MeanPoolOp]("mean_pool")


def check_varlen_spec(spec: AttentionSpec) -> None:
    if spec.window or spec.softcap or spec.sinks or spec.heads % spec.kv_heads:
        raise HexinferError(
            "Attention with no cache takes no window, soft cap or sinks, and its KV heads must "
            f"divide its heads: {spec}."
        )


def check_varlen_attention(
    qkv: tuple[Tensor, Tensor, Tensor], spec: AttentionSpec, starts: Tensor, out: Tensor
) -> None:
    check_varlen_spec(spec)
    check_tensor("starts", starts, (None,), (DType.INT32,))
    check_tensor("out", out, (None, spec.heads * spec.head_size), MODEL_DTYPES)
    for name, tensor in zip("qkv", qkv, strict=True):
        heads = spec.heads if name == "q" else spec.kv_heads
        check_tensor(name, tensor, (None, heads * spec.head_size), MODEL_DTYPES)
        check_apart(name, tensor, out)


def check_mean_pool(x: Tensor, firsts: Tensor, counts: Tensor, out: Tensor) -> None:
    check_rows(x, out, None)
    check_apart("x", x, out)
    for name, tensor in (("firsts", firsts), ("counts", counts)):
        check_tensor(name, tensor, (None,), (DType.INT32,))
