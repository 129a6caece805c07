"""Where a tile's rows lie in the paged cache, in the layout in which threads copy them.

A thread moves 8 elements of each of several consecutive rows. That stretch never crosses the end
of a block, so it costs one entry of the block table.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def copy_layout(rows, size, warps=4, held=8):
    across = min(size // 8, 32)
    stretch = rows * across // (32 * warps)
    return gl.BlockedLayout([stretch, held], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _by_stretch(layout):
    each = [1, layout.size_per_thread[0]]
    return gl.BlockedLayout(each, layout.threads_per_warp, layout.warps_per_cta, [1, 0])


@gluon.jit
def _stretches(tile, ROWS: gl.constexpr, LAYOUT: gl.constexpr):
    STRETCH: gl.constexpr = LAYOUT.size_per_thread[0]
    each = gl.arange(0, ROWS // STRETCH, gl.SliceLayout(1, _by_stretch(LAYOUT)))
    return (tile + each * STRETCH).to(gl.uint32)


@gluon.jit
def read_table(table, tile, end, ROWS: gl.constexpr, LAYOUT: gl.constexpr, H: gl.constexpr):
    """Each stretch's block, for the ROWS keys from `tile` on."""
    starts = _stretches(tile, ROWS, LAYOUT)
    return gl.load(table + starts // H.block_size, starts < end.to(gl.uint32), 0)


@gluon.jit
def _by_row(by_stretch, LAYOUT: gl.constexpr):
    rows = gl.reshape(by_stretch, [by_stretch.numel])
    return gl.convert_layout(rows, gl.SliceLayout(1, LAYOUT), True)


@gluon.jit
def key_starts(
    block, blocks, tile, BLOCK_STRIDE: gl.constexpr, TOKEN_STRIDE: gl.constexpr,
    LAYOUT: gl.constexpr, H: gl.constexpr,
):  # fmt: skip
    """Each row's offset into a plane."""
    STRETCH: gl.constexpr = LAYOUT.size_per_thread[0]
    block = gl.minimum(block.to(gl.uint32), blocks.to(gl.uint32) - 1)
    offset = (_stretches(tile, block.shape[0] * STRETCH, LAYOUT) % H.block_size).to(gl.int32)
    firsts = block.to(gl.int64) * BLOCK_STRIDE + offset * TOKEN_STRIDE
    inside = gl.arange(0, STRETCH, gl.SliceLayout(0, _by_stretch(LAYOUT))) * TOKEN_STRIDE
    starts = gl.reshape(firsts[:, None] + inside[None, :], [block.shape[0] * STRETCH])
    # The compiler loses the alignment at a reshape, and a hint on what a call returns.
    starts = gl.convert_layout(starts, gl.SliceLayout(1, LAYOUT), True)
    ALIGNED: gl.constexpr = LAYOUT.size_per_thread[1]
    return gl.multiple_of(starts, ALIGNED)


@gluon.jit
def in_use(tile, first, end, ROWS: gl.constexpr, LAYOUT: gl.constexpr):
    """A column. The other slots may hold NaN, so zeros are read in their place."""
    starts = _stretches(tile, ROWS, LAYOUT).to(gl.int32)[:, None]
    inside = gl.arange(0, LAYOUT.size_per_thread[0], gl.SliceLayout(0, _by_stretch(LAYOUT)))
    if first is None:
        live = inside[None, :] < end - starts
    else:
        live = (inside[None, :] + (starts - first)).to(gl.uint32) < (end - first).to(gl.uint32)
    return _by_row(live, LAYOUT)[:, None]


@gluon.jit
def row_elements(data, starts, SIZE: gl.constexpr):
    dims = gl.arange(0, SIZE, gl.SliceLayout(0, starts.type.layout.parent))
    return data + starts[:, None] + dims[None, :]
