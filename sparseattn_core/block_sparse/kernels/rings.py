"""Rings of tiles in Hopper's shared memory, which one warp fills and two groups of warps read.

A ring is its tiles, the barriers that say when each is loaded, and those that say when both groups are done with it.
`count` numbers the tiles that have gone through it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Its name before Triton 3.8.


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(COUNT):
        mbarrier.init(barriers.index(n), ARRIVALS)
    return barriers


@gluon.jit
def allocate(descriptor, STAGES: gl.constexpr):
    shape: gl.constexpr = descriptor.block_type.shape
    tiles = gl.allocate_shared_memory(descriptor.dtype, [STAGES, 1, 1, shape[2], shape[3]], descriptor.layout)
    return tiles, _barriers(STAGES, 1), _barriers(STAGES, 2)


@gluon.jit
def _stage(ring, count):
    """The stages are a power of two, and masking takes fewer instructions than a signed remainder."""
    return count & ring[0].shape[0] - 1


@gluon.jit
def _phase(ring, count):
    return (count & ring[0].shape[0] != 0).to(gl.int32)


@gluon.jit
def wait_until_free(ring, count):
    mbarrier.wait(ring[2].index(_stage(ring, count)), _phase(ring, count) ^ 1)


@gluon.jit
def push(ring, count, descriptor, batch, head, start):
    wait_until_free(ring, count)
    loaded = ring[1].index(_stage(ring, count))
    mbarrier.expect(loaded, descriptor.block_type.nbytes)
    _tma_load(descriptor, [batch, head, start, 0], loaded, ring[0].index(_stage(ring, count)))
    return count + 1


@gluon.jit
def take(ring, count):
    mbarrier.wait(ring[1].index(_stage(ring, count)), _phase(ring, count))
    return ring[0].index(_stage(ring, count)).reshape([ring[0].shape[3], ring[0].shape[4]])


@gluon.jit
def free(ring, count):
    mbarrier.arrive(ring[2].index(_stage(ring, count)))
