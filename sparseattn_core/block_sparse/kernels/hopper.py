"""The attention kernel's first pass for Hopper, in Triton's Gluon dialect, where warps can be given roles.

One program stays on each multiprocessor, and draws work items from a counter. One warp loads tiles of 128 keys into
rings, and two groups of four warps take 64 queries each. A group starts the next tile's logits together with the last
tile's values, and its exponentials hide behind the other group's products. With bfloat16 values this is the "fixed"
pass, bound by the tensor cores. With FP8 values it is the "running" pass, bound by the softmax's instructions.
"""

import math
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sparseattn_core.block_sparse.kernels import rings
from sparseattn_core.block_sparse.kernels.block_lists import key_range
from sparseattn_core.block_sparse.kernels.block_rows import (
    UNSPECIALISED,
    edge_biases,
    find_row,
    is_in_range,
    is_query,
    store_outputs,
)
from sparseattn_core.block_sparse.kernels.products import (
    NO_LOGIT,
    fp8_reference,
    in_fp8_order,
    scale_of_queries,
    scales_of_head,
)
from sparseattn_core.block_sparse.kernels.tiles import count_multiprocessors
from sparseattn_core.jit import with_fast_launch

_BLOCK, _HALF = gl.constexpr(128), gl.constexpr(64)
# The loader leaves the groups notes. A work item's has its number, or -1 at the end, its batch, head and first query,
# and its numbers of tiles with biases and without. A tile's has its two scales, and any biases.
_ITEM_FIELDS = gl.constexpr(6)
_TILE_NOTES = gl.constexpr(8)  # Two more than any ring's stages, so that a note outlives its keys with no barrier.
# Weights wait for the next round of the loop packed into words. Triton would unpack them, and pack them again.
_PACK_BF16 = gl.constexpr("cvt.rn.bf16x2.f32 $0, $3, $2;")
_PACK_FP8 = gl.constexpr(
    "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $5, $4; cvt.rn.satfinite.e4m3x2.f32 b, $7, $6; "
    "mov.b32 $0, {a, b}; }"
)
_LINEAR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _write(notes, field, value):
    notes.index(field).store(gl.full([1], value, notes.dtype, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def _read(notes, field):
    return gl.max(notes.index(field).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _push_keys(memory, count, k, tile_scales, batch, head, start, biases):
    keys, _, scale_notes, bias_notes = memory
    if tile_scales is not None:
        scales = gl.load(tile_scales + start // _BLOCK * 2), gl.load(tile_scales + start // _BLOCK * 2 + 1)
        for n in gl.static_range(2):
            _write(scale_notes, count % _TILE_NOTES * 2 + n, scales[n])
    if biases is not None:
        bias_notes.index(count % _TILE_NOTES).store(biases)
    return rings.push(keys, count, k, batch, head, start)


@gluon.jit
def _push_tile(memory, counts, source, batch, head, start, biases):
    k, v, tile_scales = source
    key_tiles = _push_keys(memory, counts[0], k, tile_scales, batch, head, start, biases)
    return key_tiles, rings.push(memory[1], counts[1], v, batch, head, start // (_BLOCK // v.block_type.shape[2]))


@gluon.jit
def _load(
    sources, items, memory, mask, sizes, references, padding, biases, counter, num_items, query_start,
    COMPENSATION: gl.constexpr, HAS_MASK: gl.constexpr, KV_GROUP: gl.constexpr,
):  # fmt: skip
    q, k, v, pooled_k, pooled_v, all_scales, all_pooled_scales = sources
    queries, item_notes = items
    key_mask, mask_start, masked_keys, last_key_end = padding
    num_heads, groups, seq_len, masked = sizes[0], sizes[4], sizes[5], sizes[6]
    work_item, num_started, counts = gl.program_id(0), 0, (gl.to_tensor(0), gl.to_tensor(0))
    lanes = gl.arange(0, _BLOCK, gl.BlockedLayout([4], [32], [1], [0]))
    while work_item < num_items:
        batch, head, first, row_list, kept, edge, pooled, bias_row, near = find_row(
            work_item, *mask, references, *sizes, masked_keys, _BLOCK, COMPENSATION, query_start is not None
        )
        key_end, query = last_key_end, first
        if query_start is not None:
            key_end, query = gl.minimum(first + _BLOCK, key_end), first - query_start
        # The groups need a tile with biases to start on: a pooled one, or else one of the edge, if only of unseen keys.
        edge_start = gl.where((pooled > 0) & (edge == key_end), key_end, gl.minimum(edge, key_end - 1) & -_BLOCK)
        note = work_item, batch, head, query, gl.cdiv(pooled, _BLOCK) + gl.cdiv(key_end - edge_start, _BLOCK), kept
        rings.wait_until_free(queries, num_started)
        for n in gl.static_range(_ITEM_FIELDS):
            _write(item_notes, num_started % 2 * _ITEM_FIELDS + n, note[n])
        num_started = rings.push(queries, num_started, q, batch, head, query)

        tile_scales, pooled_scales, head = all_scales, all_pooled_scales, head // KV_GROUP
        if all_scales is not None:
            tile_scales = scales_of_head(all_scales, batch * num_heads + head, seq_len)
            pooled_scales = scales_of_head(all_pooled_scales, batch * num_heads + head, groups)
        if not v.dtype.is_fp8():  # The keys that logits are measured from.
            counts = _push_keys(memory, counts[0], k, tile_scales, batch, head, near & -_BLOCK, None), counts[1]
        if query_start is not None:  # The groups mask their first tile, so the row's own block goes first.
            no_biases, edge_start = lanes.to(gl.float32) * 0, key_end
            counts = _push_tile(memory, counts, (k, v, tile_scales), batch, head, first, no_biases)
        if COMPENSATION != "none":
            for start in range(0, pooled, _BLOCK):
                group = start + lanes
                log2 = gl.load(biases + bias_row.to(gl.int64) * groups + group, group < groups, -math.inf)
                counts = _push_tile(memory, counts, (pooled_k, pooled_v, pooled_scales), batch, head, start, log2)
        for start in range(edge_start, key_end, _BLOCK):
            bias = edge_biases(
                start + lanes, edge, first, key_mask, batch, key_end, masked, mask_start, COMPENSATION, HAS_MASK
            )
            counts = _push_tile(memory, counts, (k, v, tile_scales), batch, head, start, bias)
        for step in range(kept):
            block_start = gl.load(row_list + step) * _BLOCK
            counts = _push_tile(memory, counts, (k, v, tile_scales), batch, head, block_start, None)
        work_item = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    rings.wait_until_free(queries, num_started)
    _write(item_notes, num_started % 2 * _ITEM_FIELDS, -1)
    mbarrier.arrive(queries[1].index(num_started % 2))


@gluon.constexpr_function
def _accumulator_layout(columns, dtype):
    """For a product of operands of this dtype."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // dtype.primitive_bitwidth])


@gluon.jit
def _start_logits(queries, keys, count):
    LOGITS: gl.constexpr = _accumulator_layout(_BLOCK, queries.dtype)
    nothing = gl.zeros([_HALF, _BLOCK], gl.int32 if queries.dtype.is_int() else gl.float32, LOGITS)
    return hopper.warpgroup_mma(queries, rings.take(keys, count).permute((1, 0)), nothing, use_acc=False, is_async=True)


@gluon.jit
def _finish_logits(started, memory, count, scale, NUM_LATER: gl.constexpr):
    """The products, and what turns them into logits. `NUM_LATER` products have been started since."""
    products = hopper.warpgroup_mma_wait(NUM_LATER, deps=[started])
    rings.free(memory[0], count)
    if products.dtype.is_int():
        scale *= _read(memory[2], count % _TILE_NOTES * 2)
    return products, scale


@gluon.jit
def _weigh(logits, scale, softmax, memory, count, HAS_BIASES: gl.constexpr):
    """A tile's weights, and the softmax with them."""
    denominator, reference, running_max, value_scale, decay = softmax
    _, values, scale_notes, bias_notes = memory
    if HAS_BIASES:
        biases = bias_notes.index(count % _TILE_NOTES).load(gl.SliceLayout(0, logits.type.layout))
        logits, scale = logits * scale[:, None] + biases[None, :], gl.full_like(scale, 1)
    if values[0].dtype.is_fp8():
        new_reference, running_max = fp8_reference(gl.max(logits, 1) * scale, running_max)
        decay, new_scale = gl.exp2(reference - new_reference), _read(scale_notes, count % _TILE_NOTES * 2 + 1)
        denominator, reference = denominator * decay, new_reference
        decay, value_scale = decay * (value_scale / new_scale), new_scale
    weights = gl.exp2(logits * scale[:, None] - reference[:, None])
    return weights, (denominator + gl.sum(weights, 1), reference, running_max, value_scale, decay)


@gluon.jit
def _packed(weights, values, out):
    """For their product into `out`. The last product must have ended, or the assembler serialises them all."""
    if values[0].dtype.is_fp8():
        weights = gl.convert_layout(in_fp8_order(weights), gl.DotOperandLayout(0, out.type.layout, 4))
        words = gl.inline_asm_elementwise(_PACK_FP8, "=r,=r,=r,=r,r,r,r,r", [weights], gl.int32, False, 4)
    else:
        weights = gl.convert_layout(weights, gl.DotOperandLayout(0, out.type.layout, 2))
        words = gl.inline_asm_elementwise(_PACK_BF16, "=r,=r,r,r", [weights], gl.int32, False, 2)
    return words


@gluon.jit
def _unpacked(words, values):
    if values[0].dtype.is_fp8():
        weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [words], values[0].dtype, False, 4)
    else:
        weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], values[0].dtype, False, 2)
    return weights


@gluon.jit
def _start_values(weights, values, count, out):
    tile = rings.take(values, count)
    if tile.dtype.is_fp8():
        started = hopper.warpgroup_mma(weights, tile.permute((1, 0)), gl.zeros_like(out), use_acc=False, is_async=True)
    else:
        started = hopper.warpgroup_mma(weights, tile, out, is_async=True)
    return started


@gluon.jit
def _finish_values(started, values, count, out, decay, NUM_LATER: gl.constexpr = 0):
    sums = hopper.warpgroup_mma_wait(NUM_LATER, deps=[started])
    rings.free(values, count)
    if values[0].dtype.is_fp8():
        sums += out * gl.convert_layout(decay, gl.SliceLayout(1, out.type.layout))[:, None]
    return sums


@gluon.jit
def _advance(state, queries, memory, scale, HAS_BIASES: gl.constexpr):
    """Weigh the next tile's keys, and add the last tile's values."""
    out, softmax, words, key_tiles, value_tiles = state
    weights = _unpacked(words, memory[1])
    if weights.dtype.is_fp8():  # The tile's sums are added first, so that their registers are free for the softmax.
        sums = _start_values(weights, memory[1], value_tiles, out)
        logits = _start_logits(queries, memory[0], key_tiles)
        out = _finish_values(sums, memory[1], value_tiles, out, softmax[4], 1)
        rings.take(memory[0], key_tiles)  # It has arrived. This keeps the assembler from moving the next wait up.
        products, logit_scale = _finish_logits(logits, memory, key_tiles, scale, 0)
        weights, new_softmax = _weigh(products, logit_scale, softmax, memory, key_tiles, HAS_BIASES)
    else:
        logits = _start_logits(queries, memory[0], key_tiles)
        sums = _start_values(weights, memory[1], value_tiles, out)
        products, logit_scale = _finish_logits(logits, memory, key_tiles, scale, 1)
        weights, new_softmax = _weigh(products, logit_scale, softmax, memory, key_tiles, HAS_BIASES)
        out = _finish_values(sums, memory[1], value_tiles, out, softmax[4])
    return out, new_softmax, _packed(weights, memory[1], out), key_tiles + 1, value_tiles + 1


@gluon.jit
def _attend(shared, GROUP: gl.constexpr):
    items, memory, sizes, query_scales, outputs, out_of_range, common_scale, query_start = shared
    all_queries, item_notes = items
    num_heads, seq_len, masked = sizes[0], sizes[5], sizes[6]
    if query_start is not None:
        seq_len, masked = seq_len - query_start, masked - query_start
    HEAD_DIM: gl.constexpr = all_queries[0].shape[4]
    IS_FP8: gl.constexpr = memory[1][0].dtype.is_fp8()
    ROWS: gl.constexpr = gl.SliceLayout(1, _accumulator_layout(_BLOCK, all_queries[0].dtype))
    OUT: gl.constexpr = _accumulator_layout(HEAD_DIM, memory[1][0].dtype)
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [256 // HEAD_DIM, HEAD_DIM // 8], [4, 1], [1, 0])
    num_done, key_tiles, value_tiles = 0, 0, 0
    rings.take(all_queries, num_done)
    while _read(item_notes, num_done % 2 * _ITEM_FIELDS) >= 0:
        note, rows = num_done % 2 * _ITEM_FIELDS, GROUP * _HALF + gl.arange(0, _HALF, ROWS)
        queries = rings.take(all_queries, num_done).slice(GROUP * _HALF, _HALF)
        scale = gl.full([_HALF], common_scale, gl.float32, ROWS)
        if query_scales is not None:
            flat_head = _read(item_notes, note + 1) * num_heads + _read(item_notes, note + 2)
            scale *= scale_of_queries(query_scales, flat_head, _read(item_notes, note + 3) + rows, seq_len)
        if IS_FP8:
            reference = gl.full_like(scale, NO_LOGIT)
        else:
            near, near_scale = _finish_logits(_start_logits(queries, memory[0], key_tiles), memory, key_tiles, scale, 0)
            reference, key_tiles = gl.max(near, 1) * near_scale, key_tiles + 1

        out = gl.zeros([_HALF, HEAD_DIM], gl.float32, OUT)
        softmax = gl.zeros_like(scale), reference, reference, gl.to_tensor(1.0), scale
        products, logit_scale = _finish_logits(
            _start_logits(queries, memory[0], key_tiles), memory, key_tiles, scale, 0
        )
        if query_start is not None:
            columns = gl.arange(0, _BLOCK, gl.SliceLayout(0, products.type.layout))
            products = gl.where(columns[None, :] <= rows[:, None], products, -math.inf)
        weights, softmax = _weigh(products, logit_scale, softmax, memory, key_tiles, True)
        state = out, softmax, _packed(weights, memory[1], out), key_tiles + 1, value_tiles
        for _ in range(_read(item_notes, note + 4) - 1):
            state = _advance(state, queries, memory, scale, True)
        for _ in range(_read(item_notes, note + 5)):
            state = _advance(state, queries, memory, scale, False)
        out, softmax, words, key_tiles, value_tiles = state
        sums = _start_values(_unpacked(words, memory[1]), memory[1], value_tiles, out)
        out, value_tiles = _finish_values(sums, memory[1], value_tiles, out, softmax[4]), value_tiles + 1

        batch, head, first = _read(item_notes, note + 1), _read(item_notes, note + 2), _read(item_notes, note + 3)
        denominator, value_scale = softmax[0], softmax[3]
        if not IS_FP8:
            is_lost = is_query(first + rows, first, seq_len, masked) & ~is_in_range(denominator)
            gl.store(out_of_range + _read(item_notes, note) + 0 * rows, 1, is_lost)
        inverse = gl.convert_layout(value_scale / gl.where(denominator == 0, 1.0, denominator), gl.SliceLayout(1, OUT))
        rounded = gl.convert_layout((out * inverse[:, None]).to(outputs[0].dtype.element_ty), STORED)
        positions = first + GROUP * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, STORED))
        coordinates = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, STORED))
        store_outputs(rounded, positions, coordinates, first, batch, head, outputs, num_heads, seq_len, masked, _BLOCK)
        rings.free(all_queries, num_done)
        num_done += 1
        rings.take(all_queries, num_done)


@with_fast_launch
@gluon.jit(do_not_specialize=[*UNSPECIALISED, "num_items"])
def _hopper_attention_kernel(
    q, k, v, pooled_k, pooled_v, query_scales, tile_scales, pooled_scales, centres, biases, bits, lists, counts,
    schedule, references, num_keys, key_mask, result, places, places_stride, corrections, out_of_range, num_heads,
    heads_per_mask, exact_items, rows, groups, seq_len, masked, mask_start, scale, query_start, num_items,
    COMPENSATION: gl.constexpr, HAS_MASK: gl.constexpr, KV_GROUP: gl.constexpr,
):  # fmt: skip
    STAGES: gl.constexpr = 4 if v.dtype.is_fp8() else 2
    items = rings.allocate(q, 2), gl.allocate_shared_memory(gl.int32, [2 * _ITEM_FIELDS, 1], _LINEAR)
    memory = (
        rings.allocate(k, STAGES),
        rings.allocate(v, STAGES),
        gl.allocate_shared_memory(gl.float32, [2 * _TILE_NOTES, 1], _LINEAR),
        gl.allocate_shared_memory(gl.float32, [_TILE_NOTES, _BLOCK], _LINEAR),
    )
    hopper.fence_async_shared()
    sizes, mask = (
        (num_heads, heads_per_mask, exact_items, rows, groups, seq_len, masked),
        (bits, lists, counts, schedule),
    )
    masked_keys, key_end = key_range(num_keys, masked, seq_len)
    shared = (
        items,
        memory,
        sizes,
        query_scales,
        (result, places, places_stride, corrections, centres),
        out_of_range,
        scale,
        query_start,
    )
    sources, padding = (
        (q, k, v, pooled_k, pooled_v, tile_scales, pooled_scales),
        (key_mask, mask_start, masked_keys, key_end),
    )
    counter = out_of_range + num_items
    gl.warp_specialize(
        [
            (_attend, (shared, 0)),
            (_attend, (shared, 1)),
            (_load, (
                sources, items, memory, mask, sizes, references, padding, biases, counter, num_items, query_start,
                COMPENSATION, HAS_MASK, KV_GROUP,
            )),
        ],
        [4, 1],
        [232, 40],
    )  # fmt: skip


def _descriptor(x: Tensor, rows: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(min(x.shape[3] * x.element_size(), 128), 8 * x.element_size(), rank=4)
    return TensorDescriptor.from_tensor(x, [1, 1, rows, x.shape[3]], layout)


def first_pass(tensors: tuple[Tensor, ...], arguments: tuple[Any, ...], num_items: int, **constants: Any) -> None:
    """`tensors` are q, k, v and the pooled k and v. `out_of_range` is zeros, with one more for the counter."""
    q = tensors[0]
    value_rows = q.shape[3] if tensors[2].element_size() == 1 else _BLOCK.value
    descriptors = map(_descriptor, tensors, (_BLOCK.value, _BLOCK.value, value_rows, _BLOCK.value, value_rows))
    programs = min(count_multiprocessors(q.device), num_items)
    # Three groups of warps start with 168 registers each, and the loader's then gives most of its own away.
    _hopper_attention_kernel[(programs,)](*descriptors, *arguments, num_items, **constants, num_warps=4, maxnreg=168)
