"""The attention kernel's "fixed" pass for Hopper, in Triton's Gluon dialect, where warps can be given roles.

Bound by the tensor cores. One program stays on each multiprocessor, and draws work items from a counter. One warp loads
tiles of 128 keys into two rings, and two groups of four warps take 64 queries each. A group starts the next tile's
logits together with the last tile's values, so its exponentials hide behind its own products and the other group's.
"""

import math
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sparseattn_core.block_sparse.kernels.block_lists import key_range
from sparseattn_core.block_sparse.kernels.block_rows import (
    UNSPECIALISED,
    edge_biases,
    find_row,
    is_in_range,
    is_query,
    store_outputs,
)
from sparseattn_core.block_sparse.kernels.tiles import count_multiprocessors
from sparseattn_core.jit import with_fast_launch

_BLOCK, _HALF, _STAGES = gl.constexpr(128), gl.constexpr(64), gl.constexpr(2)
_SHARED = gl.NVMMASharedLayout(128, 16, rank=4)
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
# What the loader tells the groups of a work item. The first field is the work item, or -1 at the end.
_NOTE_FIELDS = gl.constexpr(8)
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Its name before Triton 3.8.


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(COUNT):
        mbarrier.init(barriers.index(n), ARRIVALS)
    return barriers


@gluon.jit
def _ring(descriptor):
    """Tiles, with the barriers that say when each is loaded, and when both groups are done with it."""
    shape: gl.constexpr = descriptor.block_type.shape
    tiles = gl.allocate_shared_memory(descriptor.dtype, [_STAGES, 1, 1, shape[2], shape[3]], descriptor.layout)
    return tiles, _barriers(_STAGES, 1), _barriers(_STAGES, 2)


@gluon.jit
def _push(ring, count, descriptor, batch, head, start):
    tiles, loaded, freed = ring
    stage = count % _STAGES
    mbarrier.wait(freed.index(stage), (count // _STAGES & 1) ^ 1)
    mbarrier.expect(loaded.index(stage), descriptor.block_type.nbytes)
    _tma_load(descriptor, [batch, head, start, 0], loaded.index(stage), tiles.index(stage))
    return count + 1


@gluon.jit
def _take(ring, count):
    mbarrier.wait(ring[1].index(count % _STAGES), count // _STAGES & 1)
    return ring[0].index(count % _STAGES).reshape([ring[0].shape[3], ring[0].shape[4]])


@gluon.jit
def _free(ring, count):
    mbarrier.arrive(ring[2].index(count % _STAGES))
    return count + 1


@gluon.jit
def _first_edge_tile(edge, key_end, pooled):
    """The pipeline needs a tile to start on: the first pooled one, or else one of the edge, if only of unseen keys."""
    return gl.where((pooled > 0) & (edge == key_end), key_end, gl.minimum(edge, key_end - 1) // _BLOCK * _BLOCK)


@gluon.jit
def _pooled_biases(biases, bias_row, groups, lanes):
    return gl.load(biases + bias_row.to(gl.int64) * groups + lanes, lanes < groups, -math.inf)


@gluon.jit
def _load(descriptors, memory, mask, sizes, references, key_ends, counter, num_items, COMPENSATION: gl.constexpr):
    q, k, v, pooled_k, pooled_v = descriptors
    queries, notes, noted, done, keys, values = memory
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    work_item, phase, key_tiles, value_tiles = gl.program_id(0), 1, 0, 0
    masked_keys, key_end = key_ends
    while work_item < num_items:
        batch, head, first, row_list, kept, edge, pooled, bias_row, near = find_row(
            work_item, *mask, references, *sizes, masked_keys, _BLOCK, COMPENSATION
        )
        key_tiles = _push(keys, key_tiles, k, batch, head, near)  # The keys that logits are measured from.
        mbarrier.wait(done.index(0), phase)
        note = (work_item, batch, head, first, kept, edge, pooled, bias_row)
        for n in gl.static_range(_NOTE_FIELDS):
            notes.index(n).store(gl.full([1], note[n], gl.int32, ONE))
        mbarrier.expect(noted.index(0), 2 * q.block_type.nbytes)
        for n in gl.static_range(2):
            _tma_load(q, [batch, head, first + n * _HALF, 0], noted.index(0), queries.index(n))
        if pooled > 0:
            key_tiles = _push(keys, key_tiles, pooled_k, batch, head, 0)
            value_tiles = _push(values, value_tiles, pooled_v, batch, head, 0)
        for start in range(_first_edge_tile(edge, key_end, pooled), key_end, _BLOCK):
            key_tiles = _push(keys, key_tiles, k, batch, head, start)
            value_tiles = _push(values, value_tiles, v, batch, head, start)
        for step in range(kept):
            block_start = gl.load(row_list + step) * _BLOCK
            key_tiles = _push(keys, key_tiles, k, batch, head, block_start)
            value_tiles = _push(values, value_tiles, v, batch, head, block_start)
        for start in range(_BLOCK, pooled, _BLOCK):
            key_tiles = _push(keys, key_tiles, pooled_k, batch, head, start)
            value_tiles = _push(values, value_tiles, pooled_v, batch, head, start)
        work_item, phase = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed"), phase ^ 1
    mbarrier.wait(done.index(0), phase)
    notes.index(0).store(gl.full([1], -1, gl.int32, ONE))
    mbarrier.arrive(noted.index(0))


@gluon.jit
def _noted(notes, field: gl.constexpr):
    return gl.max(notes.index(field).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _start_logits(queries, keys, count):
    nothing = gl.zeros([_HALF, _BLOCK], gl.float32, _LOGITS)
    return hopper.warpgroup_mma(queries, _take(keys, count).permute((1, 0)), nothing, use_acc=False, is_async=True)


@gluon.jit
def _weigh(products, scale, reference, bias, out):
    """The weights, laid out for their product into `out`, and their sums."""
    logits = products * scale - reference[:, None]
    weights = gl.exp2(logits if bias is None else logits + bias[None, :])
    return gl.convert_layout(weights.to(gl.bfloat16), gl.DotOperandLayout(0, out.type.layout, 2)), gl.sum(weights, 1)


@gluon.jit
def _advance(state, queries, keys, values, scale, reference, bias):
    """Weigh the next tile's keys, and add the last tile's values."""
    out, denominator, weights, key_tiles, value_tiles = state
    products = _start_logits(queries, keys, key_tiles)
    sums = hopper.warpgroup_mma(weights, _take(values, value_tiles), out, is_async=True)
    products = hopper.warpgroup_mma_wait(1, deps=[products])
    key_tiles = _free(keys, key_tiles)
    new_weights, more = _weigh(products, scale, reference, bias, out)
    out, weights = hopper.warpgroup_mma_wait(0, deps=[sums, weights])
    return out, denominator + more, new_weights, key_tiles, _free(values, value_tiles)


@gluon.jit
def _attend(shared, GROUP: gl.constexpr, COMPENSATION: gl.constexpr, HAS_MASK: gl.constexpr):
    memory, sizes, biases, key_mask, key_end, outputs, out_of_range, mask_start, scale = shared
    all_queries, notes, noted, done, keys, values = memory
    num_heads, groups, seq_len, masked = sizes[0], sizes[4], sizes[5], sizes[6]
    HEAD_DIM: gl.constexpr = all_queries.shape[4]
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [256 // HEAD_DIM, HEAD_DIM // 8], [4, 1], [1, 0])
    queries, lanes = (
        all_queries.index(GROUP).reshape([_HALF, HEAD_DIM]),
        gl.arange(0, _BLOCK, gl.SliceLayout(0, _LOGITS)),
    )
    phase, key_tiles, value_tiles = 0, 0, 0
    mbarrier.wait(noted.index(0), phase)
    work_item = _noted(notes, 0)
    while work_item >= 0:
        batch, head, first, kept = _noted(notes, 1), _noted(notes, 2), _noted(notes, 3), _noted(notes, 4)
        edge, pooled, bias_row = _noted(notes, 5), _noted(notes, 6), _noted(notes, 7)
        reference = gl.max(hopper.warpgroup_mma_wait(0, deps=[_start_logits(queries, keys, key_tiles)]), 1) * scale
        key_tiles = _free(keys, key_tiles)

        seen = edge, first, key_mask, batch, key_end, masked, mask_start
        edge_start = _first_edge_tile(edge, key_end, pooled)
        bias = edge_biases(edge_start + lanes, *seen, COMPENSATION, HAS_MASK)
        if COMPENSATION != "none":
            bias = gl.where(pooled > 0, _pooled_biases(biases, bias_row * (pooled > 0), groups, lanes), bias)
        products = hopper.warpgroup_mma_wait(0, deps=[_start_logits(queries, keys, key_tiles)])
        key_tiles = _free(keys, key_tiles)
        out = gl.zeros([_HALF, HEAD_DIM], gl.float32, OUT)
        weights, denominator = _weigh(products, scale, reference, bias, out)
        state = out, denominator, weights, key_tiles, value_tiles
        for start in range(gl.where(pooled > 0, edge_start, edge_start + _BLOCK), key_end, _BLOCK):
            bias = edge_biases(start + lanes, *seen, COMPENSATION, HAS_MASK)
            state = _advance(state, queries, keys, values, scale, reference, bias)
        for _ in range(kept):
            state = _advance(state, queries, keys, values, scale, reference, None)
        if COMPENSATION != "none":
            for start in range(_BLOCK, pooled, _BLOCK):
                log2 = _pooled_biases(biases, bias_row, groups, start + lanes)
                state = _advance(state, queries, keys, values, scale, reference, log2)
        mbarrier.arrive(done.index(0))

        out, denominator, weights, key_tiles, value_tiles = state
        sums = hopper.warpgroup_mma(weights, _take(values, value_tiles), out, is_async=True)
        out, weights = hopper.warpgroup_mma_wait(0, deps=[sums, weights])
        value_tiles = _free(values, value_tiles)
        query_positions = first + GROUP * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, _LOGITS))
        gl.store(
            out_of_range + work_item + 0 * query_positions,
            1,
            is_query(query_positions, first, seq_len, masked) & ~is_in_range(denominator),
        )
        inverse = gl.convert_layout(1 / gl.where(denominator == 0, 1.0, denominator), gl.SliceLayout(1, OUT))
        rounded = gl.convert_layout((out * inverse[:, None]).to(gl.bfloat16), STORED)
        positions = first + GROUP * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, STORED))
        coordinates = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, STORED))
        store_outputs(rounded, positions, coordinates, first, batch, head, outputs, num_heads, seq_len, masked, _BLOCK)

        phase ^= 1
        mbarrier.wait(noted.index(0), phase)
        work_item = _noted(notes, 0)


@with_fast_launch
@gluon.jit(do_not_specialize=[*UNSPECIALISED, "num_items"])
def _hopper_attention_kernel(
    q, k, v, pooled_k, pooled_v, biases, bits, lists, counts, schedule, references, num_keys, key_mask, result, places,
    places_stride, corrections, out_of_range, num_heads, heads_per_mask, exact_items, rows, groups, seq_len, masked,
    mask_start, scale, num_items,
    COMPENSATION: gl.constexpr, HAS_MASK: gl.constexpr,
):  # fmt: skip
    queries = gl.allocate_shared_memory(q.dtype, [2, 1, 1, _HALF, q.block_type.shape[3]], q.layout)
    notes = gl.allocate_shared_memory(gl.int32, [_NOTE_FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    memory = queries, notes, _barriers(1, 1), _barriers(1, 2), _ring(k), _ring(v)
    hopper.fence_async_shared()
    sizes, mask = (
        (num_heads, heads_per_mask, exact_items, rows, groups, seq_len, masked),
        (bits, lists, counts, schedule),
    )
    key_ends, outputs = key_range(num_keys, masked, seq_len), (result, places, places_stride, corrections)
    shared = memory, sizes, biases, key_mask, key_ends[1], outputs, out_of_range, mask_start, scale
    descriptors, counter = (q, k, v, pooled_k, pooled_v), out_of_range + num_items
    gl.warp_specialize(
        [
            (_attend, (shared, 0, COMPENSATION, HAS_MASK)),
            (_attend, (shared, 1, COMPENSATION, HAS_MASK)),
            (_load, (descriptors, memory, mask, sizes, references, key_ends, counter, num_items, COMPENSATION)),
        ],
        [4, 1],
        [232, 40],
    )  # fmt: skip


def fixed_pass(tensors: tuple[Tensor, ...], arguments: tuple[Any, ...], num_items: int, **constants: Any) -> None:
    """`tensors` are q, k, v and the pooled k and v. `out_of_range` is zeros, with one more for the counter."""
    device, head_dim = tensors[0].device, tensors[0].shape[-1]
    shapes = [[1, 1, rows.value, head_dim] for rows in (_HALF, _BLOCK, _BLOCK, _BLOCK, _BLOCK)]
    descriptors = (TensorDescriptor.from_tensor(x, shape, _SHARED) for x, shape in zip(tensors, shapes, strict=True))
    programs = min(count_multiprocessors(device), num_items)
    # Three groups of warps start with 168 registers each, and the loader's then gives most of its own away.
    _hopper_attention_kernel[(programs,)](*descriptors, *arguments, num_items, **constants, num_warps=4, maxnreg=168)
