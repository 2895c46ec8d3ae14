"""The kernels of `selection/reference.py`, which says what each function gives.

The kernel that attends is bound by the tensor cores. A program takes a tile of one head's mean queries over one split
of the keys. The two that move tokens are bound by memory, and a program takes one group of one head.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels import constants
from sinksparse_plugin.kernels.sorted_keys import SortedKeys
from sparseattn_core.block_sparse.kernels.block_lists import list_blocks
from sparseattn_core.block_sparse.kernels.tiles import is_hopper, token_descriptor
from sparseattn_core.jit import with_fp_fusion

_QUERIES, _SPLITS, _NO_LOGIT = tl.constexpr(64), tl.constexpr(4), tl.constexpr(-1e30)
# The fastest on an H200. Other cards have shared memory for one stage only.
_DENSE = {"QUERIES": 128, "KEYS": 128, "num_warps": 8, "num_stages": 3}
_HYBRID = {"QUERIES": 64, "KEYS": 64, "num_warps": 4, "num_stages": 3}
_GROUPS, _MASS_WEIGHT = tl.constexpr(constants.GROUPS_IN_BLOCK), tl.constexpr(constants.MASS_WEIGHT)


@with_fp_fusion
@triton.jit(do_not_specialize=["length", "masked", "order_stride"])
def _gather_kernel(
    x, order, in_order, means, variances, log2_counts, head_stride, token_stride, order_stride, length, masked,
    num_groups,
    GROUP: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    group, head, coordinate = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    position = group * GROUP + tl.arange(0, GROUP)[:, None]
    token = tl.load(order + head * order_stride + position, position < length, other=-1).to(tl.int64)
    vectors = tl.load(x + head * head_stride + token * token_stride + coordinate, token >= 0, other=0.0)
    tl.store(in_order + (head * length + position) * WIDTH + coordinate, vectors, position < length)
    if group < num_groups:
        is_member = (token >= 0) & (position < masked)
        count, members = tl.sum(is_member.to(tl.float32)), tl.where(is_member, vectors.to(tl.float32), 0.0)
        mean = tl.sum(members, 0) / tl.maximum(count, 1.0)
        gaps = tl.where(is_member, members - mean, 0.0)
        tl.store(means + (head * num_groups + group) * WIDTH + coordinate, mean)
        tl.store(variances + head * num_groups + group, tl.sum(gaps * gaps) / tl.maximum(count, 1.0))
        if head == 0:
            tl.store(log2_counts + group, tl.where(count > 0, tl.log2(tl.maximum(count, 1.0)), float("-inf")))


def gather_groups(x: Tensor, order: Tensor, masked: int, group_size: int, num_groups: int) -> tuple[Tensor, ...]:
    (num_heads, length), width, x = order.shape, x.shape[2], x if x.stride(2) == 1 else x.contiguous()
    results = (
        x.new_empty(num_heads, length, width),
        x.new_empty(num_heads, num_groups, width),
        x.new_empty(num_heads, num_groups, dtype=torch.float32),
        x.new_empty(num_groups, dtype=torch.float32),
    )
    _gather_kernel[max(triton.cdiv(length, group_size), num_groups), num_heads](
        x, order, *results, *x.stride()[:2], order.stride(0), length, masked, num_groups,
        GROUP=group_size, WIDTH=width, num_warps=2,
    )  # fmt: skip
    return results


@triton.jit
def _tile(x, items, count, HEAD_DIM: tl.constexpr):
    return tl.load(x + items[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM), items[:, None] < count, other=0.0)


@triton.jit
def _accumulate(state, queries, k, v, head, start, scale, key_biases, row_biases):
    """Add the key tile at `start` to a running softmax. It also gives log2 of the tile's part of the denominator."""
    out, denominator, running_max = state
    keys = k.load([0, head, start, 0])
    logits = tl.dot(queries, keys.reshape(keys.shape[2], keys.shape[3]).T)
    if key_biases is not None:
        logits += key_biases
    shift = tl.max(logits, 1) * scale
    new_max = tl.maximum(running_max, shift if row_biases is None else shift + row_biases)
    shift = new_max if row_biases is None else new_max - row_biases
    weights, decay = tl.exp2(logits * scale - shift[:, None]), tl.exp2(running_max - new_max)
    part, values = tl.sum(weights, 1), v.load([0, head, start, 0])
    out = tl.dot(weights.to(queries.dtype), values.reshape(values.shape[2], values.shape[3]), out * decay[:, None])
    return (out, denominator * decay + part, new_max), tl.log2(tl.maximum(part, 1e-37)) + new_max


@triton.jit
def _key_biases(order, start, end, KEYS: tl.constexpr):
    keys = start + tl.arange(0, KEYS)[None, :]
    return tl.where(tl.load(order + keys, keys < end, other=-1) >= 0, 0.0, float("-inf"))


@with_fp_fusion
@triton.jit(do_not_specialize=["seq_len", "masked"])
def _mean_queries_kernel(
    mean_q, k, v, pooled_k, pooled_v, order, log2_counts, kept, lists, counts, partials, normalisers, log_masses,
    num_groups, seq_len, masked, scale,
    BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, HAS_PADDING: tl.constexpr,
):  # fmt: skip
    """Dense if there is no mask `kept`. With one, `lists` has the whole blocks that any of a tile's rows keeps."""
    tile, split, head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    query, num_blocks = tile * QUERIES + tl.arange(0, QUERIES), tl.cdiv(masked, BLOCK)
    queries = mean_q.load([0, head, tile * QUERIES, 0]).reshape(QUERIES, HEAD_DIM)
    state = (
        tl.zeros([QUERIES, HEAD_DIM], tl.float32), tl.zeros([QUERIES], tl.float32),
        tl.full([QUERIES], _NO_LOGIT, tl.float32),
    )  # fmt: skip
    TILES: tl.constexpr = BLOCK // KEYS
    first_block, edge = head.to(tl.int64) * num_blocks, masked // BLOCK * BLOCK
    if kept is None:
        log_masses += first_block * num_groups + query
        for block in range(split, masked // BLOCK, _SPLITS):
            biases = _key_biases(order, block * BLOCK, masked, KEYS) if HAS_PADDING else None
            state, log_mass = _accumulate(state, queries, k, v, head, block * BLOCK, scale, biases, None)
            tl.store(log_masses + block * num_groups, log_mass)
        if (split == 0) & (edge < masked):
            edge_biases = _key_biases(order, edge, masked, KEYS)
            state, edge_mass = _accumulate(state, queries, k, v, head, edge, scale, edge_biases, None)
            tl.store(log_masses + (num_blocks - 1) * num_groups, edge_mass)
    else:
        rows, list_row = (
            kept + (first_block + tl.minimum(query // _GROUPS, num_blocks - 1)) * num_blocks,
            first_block + head + tile,
        )
        num_steps = tl.load(counts + list_row, tile <= num_blocks, other=0) * TILES
        for step in range(split, num_steps, _SPLITS):
            block = tl.load(lists + list_row * num_blocks + step // TILES)
            start = block * BLOCK + step % TILES * KEYS
            biases = _key_biases(order, start, masked, KEYS) if HAS_PADDING else None
            state, _ = _accumulate(state, queries, k, v, head, start, scale, biases, tl.load(rows + block))
        for start in tl.range(edge + split * KEYS, masked, _SPLITS * KEYS, num_stages=1):
            edge_biases = _key_biases(order, start, masked, KEYS)
            state, _ = _accumulate(
                state, queries, k, v, head, start, scale, edge_biases, tl.load(rows + num_blocks - 1)
            )
        for start in tl.range(split * KEYS, num_groups, _SPLITS * KEYS, num_stages=1):
            groups = start + tl.arange(0, KEYS)[None, :]
            is_kept = tl.load(rows[:, None] + tl.minimum(groups // _GROUPS, num_blocks - 1)) == 0
            pooled_biases = tl.where(is_kept, float("-inf"), tl.load(log2_counts + groups) / scale)
            state, _ = _accumulate(state, queries, pooled_k, pooled_v, head, start, scale, pooled_biases, None)
    for start in tl.range(masked + split * KEYS, seq_len, _SPLITS * KEYS, num_stages=1):
        state, _ = _accumulate(state, queries, k, v, head, start, scale, _key_biases(order, start, seq_len, KEYS), None)

    out, denominator, running_max = state
    place, denominator = (head.to(tl.int64) * num_groups + query) * _SPLITS + split, tl.maximum(denominator, 1e-30)
    tl.store(partials + place[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM), out / denominator[:, None])
    tl.store(normalisers + place, running_max + tl.log2(denominator))


@with_fp_fusion
@triton.jit
def _merge_splits_kernel(partials, partial_normalisers, outputs, normalisers, HEAD_DIM: tl.constexpr):
    query, coordinate = tl.program_id(0).to(tl.int64) * 8 + tl.arange(0, 8), tl.arange(0, HEAD_DIM)
    place = query[:, None] * _SPLITS + tl.arange(0, _SPLITS)
    logs = tl.load(partial_normalisers + place)
    weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    out = tl.sum(tl.load(partials + place[:, :, None] * HEAD_DIM + coordinate) * weights[:, :, None], 1)
    tl.store(outputs + query[:, None] * HEAD_DIM + coordinate, out / tl.sum(weights, 1, keep_dims=True))
    tl.store(normalisers + query, tl.max(logs, 1) + tl.log2(tl.sum(weights, 1)))


def _attend(
    mean_q: Tensor,
    keys: SortedKeys,
    scale: float,
    launch: dict[str, Any],
    mask: tuple[Any, ...],
    log_masses: Tensor | None,
) -> tuple[Tensor, Tensor]:
    (num_heads, num_groups, head_dim), launch = (
        mean_q.shape,
        launch | ({} if is_hopper(mean_q.device) else {"num_stages": 1}),
    )
    wide = functools.partial(mean_q.new_empty, dtype=torch.float32)
    partials = wide(num_heads, num_groups, _SPLITS.value, head_dim), wide(num_heads, num_groups, _SPLITS.value)
    read = [keys.k, keys.v] + [keys.pooled_k, keys.pooled_v] * (log_masses is None)
    k, v, *pooled = (token_descriptor(x[None], launch["KEYS"]) for x in read)
    _mean_queries_kernel[num_groups // launch["QUERIES"], _SPLITS.value, num_heads](
        token_descriptor(mean_q[None], launch["QUERIES"]), k, v, *pooled or (None, None), keys.order, keys.log2_counts,
        *mask, *partials, log_masses, num_groups, keys.k.shape[1], keys.masked, scale,
        BLOCK=keys.block_size, HEAD_DIM=head_dim, HAS_PADDING=keys.has_padding, **launch,
    )  # fmt: skip
    results = wide(mean_q.shape), wide(num_heads, num_groups)
    _merge_splits_kernel[(num_heads * num_groups // 8,)](*partials, *results, HEAD_DIM=head_dim)
    return results


def attend_densely(mean_q: Tensor, keys: SortedKeys, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    num_blocks = triton.cdiv(keys.masked, keys.block_size)
    log_masses = mean_q.new_empty(len(mean_q), num_blocks, mean_q.shape[1], dtype=torch.float32)
    return *_attend(mean_q, keys, scale, _DENSE | {"KEYS": keys.block_size}, (None,) * 3, log_masses), log_masses.mT


@with_fp_fusion
@triton.jit(do_not_specialize=["num_blocks"])
def _mask_forms_kernel(kept, row_biases, bits, union_bits, num_blocks, ROWS: tl.constexpr):
    """A program takes the rows of one tile of mean queries."""
    tile, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, num_bytes = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.cdiv(num_blocks, 8)
    for start in range(0, num_bytes, 16):
        block, byte = start * 8 + tl.arange(0, 128)[None, :], start + tl.arange(0, 16)[None, :]
        places, is_pair = (head * num_blocks + row) * num_blocks + block, (row < num_blocks) & (block < num_blocks)
        flags = tl.load(kept + places, is_pair, other=0).to(tl.int32)
        tl.store(row_biases + places, tl.where(flags != 0, 0.0, float("-inf")), is_pair)
        flags <<= block % 8
        row_bytes = bits + (head * num_blocks + row) * num_bytes + byte
        tl.store(row_bytes, tl.sum(flags.reshape(ROWS, 16, 8), 2), (row < num_blocks) & (byte < num_bytes))
        union = tl.sum(tl.max(flags, 0).reshape(1, 16, 8), 2)
        tl.store(union_bits + (head * num_blocks + tile) * num_bytes + byte, union, byte < num_bytes)


def attend_hybrid(mean_q: Tensor, keys: SortedKeys, kept: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    (num_heads, num_blocks, _), rows_in_tile = kept.shape, _HYBRID["QUERIES"] // _GROUPS.value
    # Row t of the union has the blocks that any row of tile t keeps. Its other rows are empty.
    bits, union = (
        kept.new_zeros(1, num_heads, num_blocks, triton.cdiv(num_blocks, 8), dtype=torch.uint8) for _ in range(2)
    )
    row_biases = torch.empty_like(kept, dtype=torch.float32)
    _mask_forms_kernel[triton.cdiv(num_blocks, rows_in_tile), num_heads](
        kept, row_biases, bits, union, num_blocks, ROWS=rows_in_tile
    )
    mask = row_biases, *list_blocks(union, keys.masked // keys.block_size)
    return _attend(mean_q, keys, scale, _HYBRID, mask, None)[0], bits


@with_fp_fusion
@triton.jit(do_not_specialize=["num_blocks"])
def _score_kernel(
    mean_q, spreads, outputs, normalisers, log_masses, pooled_k, pooled_v, log2_counts, value_variances, scores,
    num_groups, num_blocks, scale, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = _QUERIES // _GROUPS
    head = tl.program_id(2).to(tl.int64)
    query, group = (
        tl.program_id(0) * _QUERIES + tl.arange(0, _QUERIES),
        tl.program_id(1) * _QUERIES + tl.arange(0, _QUERIES),
    )
    row, block = (
        tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None],
        tl.program_id(1) * ROWS + tl.arange(0, ROWS)[None, :],
    )
    first, vectors = head * num_groups, head * num_groups * HEAD_DIM
    queries, keys = (
        _tile(mean_q + vectors, query, num_groups, HEAD_DIM),
        _tile(pooled_k + vectors, group, num_groups, HEAD_DIM),
    )
    normaliser, log2_count = tl.load(normalisers + first + query)[:, None], tl.load(log2_counts + group)[None, :]
    pooled_mass = tl.exp2(tl.dot(queries, keys.T) * scale + log2_count - normaliser)
    pooled_mass = tl.sum(pooled_mass.reshape(_QUERIES, ROWS, _GROUPS), 2)
    log_mass = tl.load(
        log_masses + (head * num_blocks + block) * num_groups + query[:, None], block < num_blocks, other=0.0
    )
    mass = tl.exp2(tl.minimum(log_mass - normaliser, 0.0))

    out = _tile(outputs + vectors, query, num_groups, HEAD_DIM).to(queries.dtype)
    values = _tile(pooled_v + vectors, group, num_groups, HEAD_DIM)
    wide_out, wide_values, count = out.to(tl.float32), values.to(tl.float32), tl.exp2(log2_count)
    distance = (
        tl.sum(wide_out * wide_out, 1)[:, None] + tl.sum(wide_values * wide_values, 1) - 2 * tl.dot(out, values.T)
    )
    distance = (tl.maximum(distance, 0.0) + tl.load(value_variances + first + group)[None, :]) * count
    distance = tl.sum(distance.reshape(_QUERIES, ROWS, _GROUPS), 2) / tl.maximum(
        tl.sum(count.reshape(1, ROWS, _GROUPS), 2), 1.0
    )

    missed = mass - pooled_mass
    errors = tl.load(spreads + first + query)[:, None] * (missed * missed + _MASS_WEIGHT * mass * mass) * distance
    places = scores + (head * num_blocks + row) * num_blocks + block
    tl.store(places, tl.sum(errors.reshape(ROWS, _GROUPS, ROWS), 1), (row < num_blocks) & (block < num_blocks))


def score_blocks(
    mean_q: Tensor,
    spreads: Tensor,
    dense: tuple[Tensor, Tensor, Tensor],
    keys: SortedKeys,
    scale: float,
) -> Tensor:
    (num_heads, num_groups, head_dim), num_blocks = mean_q.shape, dense[2].shape[2]
    scores, tiles = spreads.new_empty(num_heads, num_blocks, num_blocks), num_groups // _QUERIES.value
    _score_kernel[tiles, tiles, num_heads](
        mean_q, spreads, *dense, keys.pooled_k, keys.pooled_v, keys.log2_counts, keys.value_variances, scores,
        num_groups, num_blocks, scale, HEAD_DIM=head_dim,
    )  # fmt: skip
    return scores


@with_fp_fusion
@triton.jit(do_not_specialize=["length", "masked", "num_heads"])
def _scatter_kernel(
    out,
    dense,
    hybrid,
    order,
    result,
    length,
    masked,
    num_heads,
    num_groups,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    group, head, coordinate = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    position = group * GROUP + tl.arange(0, GROUP)[:, None].to(tl.int64)
    token = tl.load(order + head * length + position, position < length, other=-1).to(tl.int64)
    mean = (head * num_groups + tl.minimum(group, num_groups - 1)) * HEAD_DIM + coordinate
    correction = tl.where(position < masked, (tl.load(dense + mean) - tl.load(hybrid + mean))[None, :], 0.0)
    vectors = tl.load(out + (position * num_heads + head) * HEAD_DIM + coordinate, token >= 0)
    tl.store(result + (token * num_heads + head) * HEAD_DIM + coordinate, vectors + correction, token >= 0)


def scatter_corrected(
    out: Tensor, dense: Tensor, hybrid: Tensor, order: Tensor, masked: int, group_size: int, num_queries: int
) -> Tensor:
    length, num_heads, head_dim = out.shape
    result = out.new_empty(num_queries, num_heads, head_dim)
    _scatter_kernel[triton.cdiv(length, group_size), num_heads](
        out, dense, hybrid, order, result, length, masked, num_heads, dense.shape[1],
        GROUP=group_size, HEAD_DIM=head_dim, num_warps=2,
    )  # fmt: skip
    return result
