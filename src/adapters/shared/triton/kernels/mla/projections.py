"""What comes before and after latent attention: a small product for each head.

With few tokens each launch is all latency. So absorbing shares one with the cache's write, which
it does not depend on, and a single token's runs are merged by the programs that expand them.
"""

import triton
import triton.language as tl

from ..pdl import await_inputs, let_next_start
from ..rows import row_at
from ..split_kv import joined
from .attention import decode_runs
from .cache import read_rows, store_latent


@triton.jit
def _project(
    program, tokens, x, weights, out, P: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (P.outputs + OUTPUTS - 1) // OUTPUTS
    head, tile = program // across % P.heads, program // (across * P.heads)
    rows = tile * ROWS + tl.arange(0, ROWS)
    n = (program % across * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    x_at = row_at(x, rows)[:, None] + head * P.x_head
    weights_at = weights + head.to(tl.int64) * P.weights_head + n * P.output_stride
    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    WHOLE: tl.constexpr = P.inputs <= DEPTH
    await_inputs(PDL and not WHOLE)
    for done in range(0, P.inputs, DEPTH):
        k = done + tl.arange(0, DEPTH)
        live = (k < P.inputs)[:, None] & (n < P.outputs)
        w = tl.load(weights_at + k[:, None] * P.input_stride, live, 0.0)
        await_inputs(PDL and WHOLE)
        a = tl.load(x_at + k[None, :], (rows < tokens)[:, None] & (k < P.inputs)[None, :], 0.0)
        sums = tl.dot(a, w.to(a.dtype), sums, input_precision="ieee")
    at = row_at(out, rows)[:, None] + head * P.outputs + n
    tl.store(at, sums, (rows < tokens)[:, None] & (n < P.outputs))


@triton.jit(do_not_specialize=["tokens"])
def project(
    tokens, x, weights, out, P: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each head of x times that head's own matrix."""
    let_next_start(PDL)
    _project(tl.program_id(0), tokens, x, weights, out, P, ROWS, OUTPUTS, DEPTH, PDL)


@triton.jit(do_not_specialize=["tokens", "rope_rows", "blocks"])
def store_and_project(
    tokens, x, weights, out, queries, compressed, positions, slots, rope, rope_rows, norm, eps,
    latents, rotaries, blocks, scale, H: tl.constexpr, P: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The first programs store a token each."""
    let_next_start(PDL)
    if tl.program_id(0) < tokens:
        store_latent(
            queries, compressed, positions, slots, rope, rope_rows, norm, eps,
            latents, rotaries, blocks, scale, H, PDL,
        )  # fmt: skip
    else:
        _project(tl.program_id(0) - tokens, tokens, x, weights, out, P, ROWS, OUTPUTS, DEPTH, PDL)


@triton.jit(do_not_specialize=["columns", "pieces"])
def merge_and_expand(
    absorbed, partial, weights, out, batch, columns, pieces,
    H: tl.constexpr, T: tl.constexpr, P: tl.constexpr, OUTPUTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Some outputs of one head, in a step of one token. Each program merges for itself."""
    let_next_start(PDL)
    WIDTH: tl.constexpr = H.latent_width
    across: tl.constexpr = (P.outputs + OUTPUTS - 1) // OUTPUTS
    head, n = (
        tl.program_id(0) // across,
        tl.program_id(0) % across * OUTPUTS + tl.arange(0, OUTPUTS),
    )
    at = weights + head.to(tl.int64) * P.weights_head + n * P.output_stride
    w = read_rows(at, n < P.outputs, H.latent_size, WIDTH)
    runs = tl.sum(decode_runs(tl.arange(0, 1), batch, 1, 1, columns, pieces, H, T)[1])
    await_inputs(PDL)
    dims = tl.arange(0, WIDTH)
    if runs > 1:
        latent = joined(partial, head, runs, dims, True, H.heads, H.latent_size, 4)
    else:
        latent = tl.load(absorbed + head * H.latent_size + dims, dims < H.latent_size, 0.0)
        latent = latent.to(tl.float32)
    tl.store(out + head * P.outputs + n, tl.sum(w * latent[None, :], 1), n < P.outputs)
