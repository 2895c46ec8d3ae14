"""The mean queries' two passes over all the keys. `selection/reference.py` says what each function gives.

Both are bound by the tensor cores. A program takes a tile of one head's mean queries over one split of the keys.
Neither needs a running softmax: the first measures each block's logits from their own maximum, and the second knows the
denominators from the first.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels import constants
from sinksparse_plugin.kernels.blocks import Blocks
from sparseattn_core.block_sparse.kernels.block_lists import is_kept, key_range
from sparseattn_core.block_sparse.kernels.constants import GROUPS_IN_BLOCK
from sparseattn_core.block_sparse.kernels.pooling import valid_keys
from sparseattn_core.block_sparse.kernels.products import (
    FP8_HEADROOM,
    KEY_TILE,
    fp8_value_products,
    key_products,
    load_tile,
    scale_of_queries,
    scales_of_head,
)
from sparseattn_core.block_sparse.kernels.tiles import (
    KEYS,
    count_multiprocessors,
    is_hopper,
    key_descriptors,
    token_descriptor,
)
from sparseattn_core.jit import cdiv, with_fast_launch

_GROUPS, _NO_LOGIT, _KEYS = tl.constexpr(GROUPS_IN_BLOCK), tl.constexpr(constants.NO_LOGIT), tl.constexpr(KEYS)
_WEIGHT_SCALE = tl.constexpr(2.0**14)  # The weights are at most 1, and most would be too small for float16.
# The fastest on an H200. Other cards take one stage less, for want of shared memory.
_MASSES = {"QUERIES": 128, "num_warps": 8, "num_stages": 2}
_INT8_MASSES = {"QUERIES": 64, "num_warps": 4, "num_stages": 3}
_CORRECTIONS = {"QUERIES": 128, "KEYS": 64, "num_warps": 4, "num_stages": 2}
_FP8_CORRECTIONS = {"QUERIES": 64, "KEYS": 128, "num_warps": 4, "num_stages": 3}
_SIZES = ["num_heads", "num_blocks", "num_columns", "seq_len", "masked"]


@triton.jit
def _log2_sum(logits, scale, AXIS: tl.constexpr):
    """log2 of the sum of 2 ** (logits · scale)."""
    largest = tl.maximum(tl.max(logits, AXIS, keep_dims=True) * scale, _NO_LOGIT)
    return tl.max(largest, AXIS) + tl.log2(tl.maximum(tl.sum(tl.exp2(logits * scale - largest), AXIS), 1e-30))


@triton.jit
def _column(column, offset, WIDTH: tl.constexpr, batch, key_mask, sizes, BLOCK: tl.constexpr):
    """Where a tile of a column starts, and which of its keys exist."""
    num_blocks, seq_len, masked, masked_keys = sizes
    is_exact = column >= num_blocks
    start = (column + tl.where(is_exact, masked // BLOCK - num_blocks, 0)) * BLOCK + offset
    keys, end = start + tl.arange(0, WIDTH), tl.where(is_exact, seq_len, masked_keys)
    is_valid = valid_keys(key_mask, batch, keys, end, masked, seq_len, key_mask is not None)
    return start, is_valid & (keys >= tl.where(is_exact, masked, 0))


@with_fast_launch
@triton.jit(do_not_specialize=_SIZES)
def _masses_kernel(
    mean_q, k, query_scales, tile_scales, key_mask, num_keys, masses, num_groups, num_heads, num_blocks, num_columns,
    seq_len, masked, scale, BLOCK: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    first, split, splits = tl.program_id(0) * QUERIES, tl.program_id(1), tl.num_programs(1)
    batch, head = tl.program_id(2) // num_heads, tl.program_id(2) % num_heads
    query, queries = first + tl.arange(0, QUERIES), load_tile(mean_q, batch, head, first)
    if tile_scales is not None:
        scale *= scale_of_queries(query_scales, tl.program_id(2), query[:, None], num_groups)
        tile_scales = scales_of_head(tile_scales, tl.program_id(2), seq_len)
    masked_keys, num_queries = key_range(num_keys, masked, seq_len)[0], num_blocks * _GROUPS
    masses += (tl.program_id(2).to(tl.int64) * num_queries + query) * num_columns
    # A split has neighbouring blocks. It stores eight at a time, since each store makes the warps wait for each other.
    whole_blocks, lane, logs = masked_keys // BLOCK, tl.arange(0, 8)[None, :], tl.zeros([QUERIES, 8], tl.float32)
    first_block, end_block = whole_blocks * split // splits, whole_blocks * (split + 1) // splits
    for block in range(first_block, end_block):
        products, logit_scale = key_products(queries, k, tile_scales, batch, head, block * BLOCK, scale)
        place = (block - first_block) % 8
        logs = tl.where(lane == place, _log2_sum(products, logit_scale, 1)[:, None], logs)
        if (place == 7) | (block == end_block - 1):
            tl.store(masses[:, None] + block - place + lane, logs, (query[:, None] < num_queries) & (lane <= place))
    for column in tl.range(whole_blocks + split, num_columns, splits, num_stages=1):
        start, is_key = _column(column, 0, BLOCK, batch, key_mask, (num_blocks, seq_len, masked, masked_keys), BLOCK)
        edge_products, edge_scale = key_products(queries, k, tile_scales, batch, head, start, scale)
        logits = tl.where(is_key[None, :], edge_products * edge_scale, float("-inf"))
        tl.store(masses + column, _log2_sum(logits, 1.0, 1), query < num_queries)


@with_fast_launch
@triton.jit(do_not_specialize=_SIZES[:3])
def _pooled_masses_kernel(
    mean_q, pooled_k, query_scales, tile_scales, log2_counts, masses, num_groups, num_heads, num_blocks, num_columns,
    scale, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    head, num_queries, coordinate = tl.program_id(2).to(tl.int64), num_blocks * _GROUPS, tl.arange(0, HEAD_DIM)
    query, group = tl.program_id(0) * _KEYS + tl.arange(0, _KEYS), tl.program_id(1) * _KEYS + tl.arange(0, _KEYS)
    queries = tl.load(mean_q + (head * num_groups + query[:, None]) * HEAD_DIM + coordinate)
    keys = tl.load(pooled_k + (head * num_groups + group[:, None]) * HEAD_DIM + coordinate)
    if tile_scales is not None:
        scale *= tl.load(scales_of_head(tile_scales, head, num_groups) + tl.program_id(1) * _KEYS // KEY_TILE * 2)
        scale *= scale_of_queries(query_scales, head, query[:, None], num_groups)
    logits = tl.dot(queries, keys.T) * scale + tl.load(log2_counts + head // num_heads * num_groups + group)[None, :]
    block = tl.program_id(1) * (_KEYS // _GROUPS) + tl.arange(0, _KEYS // _GROUPS)[None, :]
    tl.store(
        masses + (head * num_queries + query[:, None]) * num_columns + block,
        _log2_sum(logits.reshape(_KEYS, _KEYS // _GROUPS, _GROUPS), 1.0, 2),
        (query[:, None] < num_queries) & (block < num_blocks),
    )


@functools.cache
def _count_splits(programs: int, device: torch.device) -> int:
    """So many that the last wave of programs is nearly full. Each costs a little, too."""
    at_once = 2 * count_multiprocessors(device)
    return min(range(1, 9), key=lambda splits: cdiv(programs * splits, at_once) * (1 / splits + 0.015))


def _launch(blocks: Blocks, tile: dict[str, int]) -> tuple[tuple[int, int, int], tuple, dict[str, int]]:
    """The grid, the sizes and the constants. The splits don't depend on the batch, since they change the rounding."""
    (batch, num_heads, num_groups, _), device = blocks.groups.means.q.shape, blocks.tokens.k.device
    tiles = cdiv(blocks.num_blocks * GROUPS_IN_BLOCK, tile["QUERIES"])
    sizes = num_groups, num_heads, blocks.num_blocks, blocks.num_columns, blocks.seq_len, blocks.masked
    stages = {} if is_hopper(device) else {"num_stages": tile["num_stages"] - 1}
    grid = tiles, _count_splits(tiles * num_heads, device), batch * num_heads
    return grid, sizes, tile | stages | {"BLOCK": blocks.block_size}


def block_masses(blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
    grid, sizes, tile = _launch(blocks, _MASSES if blocks.tokens.tile_scales is None else _INT8_MASSES)
    means, log2_counts = blocks.groups
    batch, num_heads, num_groups, head_dim = means.q.shape
    shape = batch, num_heads, blocks.num_blocks * GROUPS_IN_BLOCK, blocks.num_columns
    masses, pooled_masses = (log2_counts.new_empty(shape) for _ in range(2))
    _masses_kernel[grid](
        token_descriptor(means.q, tile["QUERIES"]), token_descriptor(blocks.tokens.k, blocks.block_size),
        means.query_scales, blocks.tokens.tile_scales, blocks.key_mask, blocks.num_keys, masses, *sizes, scale, **tile,
    )  # fmt: skip
    _pooled_masses_kernel[num_groups // KEYS, num_groups // KEYS, grid[2]](
        means.q, means.k, means.query_scales, means.tile_scales, log2_counts, pooled_masses, *sizes[:4], scale,
        HEAD_DIM=head_dim,
    )  # fmt: skip
    return masses, pooled_masses


@triton.jit
def row_denominators(masses, pooled_masses, row_bits, num_blocks, num_columns):
    """log2 of the softmax denominators of one row's mean queries: dense, or under the row's mask if that is given."""
    logs = tl.full([_GROUPS], _NO_LOGIT, tl.float32)
    for start in range(0, num_columns, 256):
        column = start + tl.arange(0, 256)[None, :]
        places = tl.arange(0, _GROUPS)[:, None] * num_columns + column
        parts = tl.load(masses + places, column < num_columns, other=_NO_LOGIT)
        if row_bits is not None:
            is_pooled = (is_kept(row_bits, column, column < num_blocks) == 0) & (column < num_blocks)
            parts = tl.where(is_pooled, tl.load(pooled_masses + places, column < num_blocks), parts)
        logs = _log2_sum(tl.join(logs, _log2_sum(parts, 1.0, 1)), 1.0, 1)
    return logs


@with_fast_launch
@triton.jit(do_not_specialize=_SIZES[:3])
def _denominators_kernel(masses, pooled_masses, bits, denominators, num_heads, num_blocks, num_columns):
    """Bound by memory. A program takes one row."""
    row, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    first, row_bits = (
        (head * num_blocks + row) * _GROUPS,
        bits + (head % num_heads * num_blocks + row) * tl.cdiv(num_blocks, 8),
    )
    masses, pooled_masses = masses + first * num_columns, pooled_masses + first * num_columns
    denominators += 2 * (first + tl.arange(0, _GROUPS))
    tl.store(denominators, row_denominators(masses, None, None, num_blocks, num_columns))
    tl.store(denominators + 1, row_denominators(masses, pooled_masses, row_bits, num_blocks, num_columns))


@triton.jit
def _add_tile(out, queries, source, batch, head, start, scale, shifts, factors, key_biases):
    k, v, tile_scales = source
    logits, logit_scale = key_products(queries, k, tile_scales, batch, head, start, scale)
    if key_biases is not None:
        logits, logit_scale = logits * logit_scale + key_biases, 1.0
    if v.dtype.is_fp8():
        reference = tl.maximum(tl.max(logits, 1, keep_dims=True) * logit_scale, _NO_LOGIT) - FP8_HEADROOM
        weights = tl.exp2(logits * logit_scale - reference)
        sums, value_scale = fp8_value_products(weights, v, tile_scales, batch, head, start)
        out = tl.fma(sums, tl.exp2(reference - shifts) * factors * value_scale, out)
    else:
        weights = tl.exp2(logits * logit_scale - shifts) * factors
        out = tl.dot(weights.to(v.dtype), load_tile(v, batch, head, start), out)
    return out


@with_fast_launch
@triton.jit(do_not_specialize=_SIZES)
def _corrections_kernel(
    mean_q, k, v, pooled_k, pooled_v, query_scales, tile_scales, pooled_scales, log2_counts, key_mask, num_keys, bits,
    denominators, partials, num_groups, num_heads, num_blocks, num_columns, seq_len, masked, scale,
    BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One product with the values gives the difference of the two outputs, from the difference of their weights."""
    first, split, splits = tl.program_id(0) * QUERIES, tl.program_id(1), tl.num_programs(1)
    batch, head = tl.program_id(2) // num_heads, tl.program_id(2) % num_heads
    masked_keys, num_queries = key_range(num_keys, masked, seq_len)[0], num_blocks * _GROUPS
    query, queries = first + tl.arange(0, QUERIES)[:, None], load_tile(mean_q, batch, head, first)
    if tile_scales is not None:
        scale *= scale_of_queries(query_scales, tl.program_id(2), query, num_groups)
        tile_scales = scales_of_head(tile_scales, tl.program_id(2), seq_len)
        pooled_scales = scales_of_head(pooled_scales, tl.program_id(2), num_groups)
    clamped = tl.minimum(query, num_queries - 1)
    denominators += 2 * (tl.program_id(2).to(tl.int64) * num_queries + clamped)
    dense, hybrid = tl.load(denominators), tl.load(denominators + 1)
    # A kept key has a weight in both. It is measured from the smaller denominator, so that nothing overflows.
    kept_shift = tl.minimum(dense, hybrid)
    kept_factor = (tl.exp2(kept_shift - dense) - tl.exp2(kept_shift - hybrid)) * _WEIGHT_SCALE
    bits += head.to(tl.int64) * num_blocks * tl.cdiv(num_blocks, 8)
    row_bits = bits + clamped // _GROUPS * tl.cdiv(num_blocks, 8)

    TILES: tl.constexpr = BLOCK // KEYS
    out, whole_steps = tl.zeros(queries.shape, tl.float32), masked_keys // BLOCK * TILES
    for step in range(split, whole_steps, splits):
        keeps = is_kept(row_bits, step // TILES, True) != 0
        shifts, factors = tl.where(keeps, kept_shift, dense), tl.where(keeps, kept_factor, _WEIGHT_SCALE)
        out = _add_tile(out, queries, (k, v, tile_scales), batch, head, step * KEYS, scale, shifts, factors, None)
    sizes = num_blocks, seq_len, masked, masked_keys
    for step in tl.range(whole_steps + splits - 1 - split, num_columns * TILES, splits, num_stages=1):
        column = step // TILES
        start, is_key = _column(column, step % TILES * KEYS, KEYS, batch, key_mask, sizes, BLOCK)
        keeps = (is_kept(row_bits, column, column < num_blocks) != 0) | (column >= num_blocks)
        shifts, factors = tl.where(keeps, kept_shift, dense), tl.where(keeps, kept_factor, _WEIGHT_SCALE)
        biases = tl.where(is_key, 0.0, float("-inf"))[None, :]
        out = _add_tile(out, queries, (k, v, tile_scales), batch, head, start, scale, shifts, factors, biases)
    for first_group in tl.range(split * KEYS, num_groups, splits * KEYS, num_stages=1):
        group = first_group + tl.arange(0, KEYS)[None, :]
        log2 = tl.load(log2_counts + batch * num_groups + group, group < num_groups, other=float("-inf"))
        pooled_biases = tl.where(_kept_groups(row_bits, first_group, num_blocks, KEYS), float("-inf"), log2)
        out = _add_tile(
            out, queries, (pooled_k, pooled_v, pooled_scales), batch, head, first_group, scale, hybrid, -_WEIGHT_SCALE,
            pooled_biases,
        )  # fmt: skip

    place = (split * tl.num_programs(2) + tl.program_id(2)).to(tl.int64) * num_queries + query
    tl.store(partials + place * out.shape[1] + tl.arange(0, out.shape[1]), out / _WEIGHT_SCALE, query < num_queries)


@triton.jit
def _kept_groups(row_bits, first_group, num_blocks, KEYS: tl.constexpr):
    """Whether each row keeps the block of each group of a tile. A row's bits for the tile are read as one word."""
    word, first_byte = tl.zeros(row_bits.shape, tl.int32), first_group // (8 * _GROUPS)
    for n in tl.static_range(KEYS // (8 * _GROUPS)):
        word |= tl.load(row_bits + first_byte + n, (first_byte + n) * 8 < num_blocks, other=0).to(tl.int32) << 8 * n
    return word >> tl.arange(0, KEYS)[None, :] // _GROUPS & 1 != 0


def corrections(blocks: Blocks, bits: Tensor, masses: tuple[Tensor, Tensor], scale: float) -> Tensor:
    tokens, (means, log2_counts), shape = blocks.tokens, blocks.groups, masses[0].shape[:3]
    grid, sizes, tile = _launch(blocks, _FP8_CORRECTIONS if tokens.has_fp8_values else _CORRECTIONS)
    tile["KEYS"] = min(tile["KEYS"], blocks.block_size)
    denominators = log2_counts.new_empty(*shape, 2)
    partials = log2_counts.new_empty(grid[1], *shape, means.q.shape[3], dtype=tokens.dtype)
    _denominators_kernel[blocks.num_blocks, grid[2]](*masses, bits, denominators, *sizes[1:4], num_warps=2)
    _corrections_kernel[grid](
        token_descriptor(means.q, tile["QUERIES"]), *key_descriptors(tokens, tile["KEYS"]),
        *key_descriptors(means, tile["KEYS"]), means.query_scales, tokens.tile_scales, means.tile_scales, log2_counts,
        blocks.key_mask, blocks.num_keys, bits, denominators, partials, *sizes, scale, **tile,
    )  # fmt: skip
    return partials.sum(0)
