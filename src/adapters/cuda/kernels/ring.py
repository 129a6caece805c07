"""How the warp groups of one program hand each other tiles, and the tensor cores.

A ring is a few tiles in shared memory, each with a barrier for "full" and one for "free". One warp
group fills them in order, and its readers take and release them. Both sides count turns from 0.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

# Triton renamed these after 3.6.
group_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

_Ring = namedtuple("_Ring", "tiles full free")
_GROUP_THREADS = gl.constexpr(128)
_EVERYWHERE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# The compiler takes the hardware's barriers from 0 up, and there are 16.
_FIRST_TURN_BARRIER = gl.constexpr(14)


@gluon.jit
def _with_barriers(tiles, WRITERS: gl.constexpr, READERS: gl.constexpr):
    TILES: gl.constexpr = tiles.shape[0]
    full = gl.allocate_shared_memory(gl.int64, [TILES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [TILES, 1], mbarrier.MBarrierLayout())
    for tile in gl.static_range(TILES):
        mbarrier.init(full.index(tile), WRITERS)
        mbarrier.init(free.index(tile), READERS)
    return _Ring(tiles, full, free)


@gluon.jit
def new_tiles(TILES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, DTYPE: gl.constexpr):
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], DTYPE)
    return gl.allocate_shared_memory(DTYPE, [TILES, ROWS, COLUMNS], LAYOUT)


@gluon.jit
def new_ring(
    TILES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, DTYPE: gl.constexpr,
    READERS: gl.constexpr, BY_HAND: gl.constexpr = False,
):  # fmt: skip
    """Its tiles come by `fill`, or BY_HAND by stores to a `free_tile` and then `hand_over`."""
    tiles = new_tiles(TILES, ROWS, COLUMNS, DTYPE)
    return _with_barriers(tiles, 1 if BY_HAND else _GROUP_THREADS, READERS)


@gluon.jit
def new_mailbox(READERS: gl.constexpr):
    numbers = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return _with_barriers(numbers, 1, READERS)


@gluon.jit
def _place(ring, turn):
    """The tile, and whether the lap is odd."""
    TILES: gl.constexpr = ring.tiles.shape[0]
    turn = turn.to(gl.uint32)
    return (turn % TILES).to(gl.int32), (turn // TILES % 2).to(gl.int32)


@gluon.jit
def free_tile(ring, turn):
    """A new barrier counts the lap before its first as over, so every tile starts free."""
    tile, lap = _place(ring, turn)
    mbarrier.wait(ring.free.index(tile), lap ^ 1)
    return ring.tiles.index(tile)


@gluon.jit
def fill(ring, turn, source, live):
    """Zeros go where `live` is false. The tile counts as full once the copies have landed."""
    start_copy(free_tile(ring, turn), source, live)
    async_copy.mbarrier_arrive(ring.full.index(_place(ring, turn)[0]), increment_count=False)


@gluon.jit
def hand_over(ring, turn):
    """The fence for the tensor cores is in `take`. Here it would wait for loads in flight."""
    group_barrier()
    mbarrier.arrive(ring.full.index(_place(ring, turn)[0]))


@gluon.jit
def take(ring, turn):
    tile, lap = _place(ring, turn)
    mbarrier.wait(ring.full.index(tile), lap)
    hopper.fence_async_shared()
    return ring.tiles.index(tile)


@gluon.jit
def tile_at(ring, turn):
    """One that was taken."""
    return ring.tiles.index(_place(ring, turn)[0])


@gluon.jit
def release(ring, turn):
    group_barrier()  # one thread speaks for the group
    mbarrier.arrive(ring.free.index(_place(ring, turn)[0]))


@gluon.jit
def post(mailbox, turn, number):
    """A mailbox is a ring of numbers."""
    free_tile(mailbox, turn).store(gl.full([1], number, gl.int32, _EVERYWHERE))
    group_barrier()
    mbarrier.arrive(mailbox.full.index(_place(mailbox, turn)[0]))


@gluon.jit
def collect(mailbox, turn):
    number = gl.sum(take(mailbox, turn).load(_EVERYWHERE), 0)
    release(mailbox, turn)
    return number


@gluon.jit
def take_turn(GROUP: gl.constexpr):
    """Of two groups."""
    barrier = gl.to_tensor(_FIRST_TURN_BARRIER + GROUP)
    gl.inline_asm_elementwise("bar.sync $1, 256; // $0", "=r,n", [barrier], gl.int32, False, 1)


@gluon.jit
def pass_turn(GROUP: gl.constexpr):
    barrier = gl.to_tensor(_FIRST_TURN_BARRIER + 1 - GROUP)
    gl.inline_asm_elementwise("bar.arrive $1, 256; // $0", "=r,n", [barrier], gl.int32, False, 1)
