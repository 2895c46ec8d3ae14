"""Queries and keys in int8, and values in FP8. `block_sparse/quantisation.py` says how they are rounded.

Bound by memory. For int8, a program takes a few tiles of one head's queries or keys, so that each tile loads while the
one before is rotated. For FP8 it takes one tile of values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.block_sparse.kernels import constants
from sparseattn_core.block_sparse.kernels.operands import Groups, Operands, hadamard
from sparseattn_core.block_sparse.kernels.pooling import valid_keys
from sparseattn_core.block_sparse.kernels.products import KEY_TILE, in_fp8_order
from sparseattn_core.block_sparse.kernels.tiles import is_hopper
from sparseattn_core.jit import cdiv, with_fast_launch

_INT8_LIMIT, _FP8_LIMIT = tl.constexpr(constants.INT8_LIMIT), tl.constexpr(constants.FP8_LIMIT)
_LEAST_VALUE_SCALE = tl.constexpr(constants.LEAST_VALUE_SCALE)
_GROUPS = tl.constexpr(16)  # In a program's tiles: the fewest columns that a matrix product can have.
_SIZES = ["num_heads", "seq_len", "mask_start"]


@triton.jit
def _find_tokens(positions, source, flat_head, sizes):
    """The offsets of one head's tokens at these positions, and which of them are there and are no padding."""
    strides, order, key_mask, log2_counts = source
    num_heads, seq_len, mask_start = sizes
    batch, head, tokens = flat_head // num_heads, flat_head % num_heads, positions
    is_token = valid_keys(key_mask, batch, positions, seq_len, mask_start, seq_len, key_mask is not None)
    if log2_counts is not None:
        is_token &= tl.load(log2_counts + batch * seq_len + positions, is_token, other=0.0) >= 0
    if order is not None:
        tokens = tl.load(order + head * seq_len + positions, is_token, other=-1)
        is_token = tokens >= 0
    return batch * strides[0] + head * strides[1] + tokens.to(tl.int64) * strides[2], is_token


@with_fast_launch
@triton.jit(do_not_specialize=_SIZES)
def _centres_kernel(
    k, v, k_strides, v_strides, order, key_mask, centres, num_heads, seq_len, mask_start, HEAD_DIM: tl.constexpr
):
    flat_head, coordinate = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_DIM)
    positions = tl.arange(0, KEY_TILE)[:, None].to(tl.int64) * seq_len // KEY_TILE
    for n in tl.static_range(2):
        source = (k_strides, v_strides)[n], order, key_mask, None
        offsets, is_token = _find_tokens(positions, source, flat_head, (num_heads, seq_len, mask_start))
        sums = tl.sum(tl.load((k, v)[n] + offsets + coordinate, is_token, other=0.0).to(tl.float32), 0)
        count = tl.maximum(tl.sum(is_token.to(tl.float32)), 1.0)
        tl.store(centres + (2 * flat_head + n) * HEAD_DIM + coordinate, sums / count)


def find_centres(k: Tensor, v: Tensor, key_mask: Tensor | None = None, order: Tensor | None = None) -> Tensor:
    """The mean of a sample of the valid keys and of their values. A contiguous `order` is (heads, positions)."""
    batch, num_heads, seq_len, head_dim = k.shape
    centres, seq_len = k.new_empty(batch, num_heads, 2, head_dim), seq_len if order is None else order.shape[1]
    _centres_kernel[(batch * num_heads,)](
        k, v, k.stride()[:3], v.stride()[:3], order, key_mask, centres, num_heads, seq_len,
        _mask_start(key_mask, seq_len), HEAD_DIM=head_dim, num_warps=8,
    )  # fmt: skip
    return centres


def _mask_start(key_mask: Tensor | None, seq_len: int) -> int:
    return 0 if key_mask is None else seq_len - key_mask.shape[1]


@triton.jit
def _to_int8(x):
    """Adding 1.5 · 2²³ leaves the nearest integer in the lowest bits, in an eighth of a conversion's time."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _round_to_int8(x, source, centres, results, shared, HEAD_DIM: tl.constexpr, GROUP: tl.constexpr):
    """Keys have `centres`, and queries None."""
    out, scales, means = results
    signs, out_stride, sizes, masked, num_groups = shared
    flat_head, seq_len, coordinate = tl.program_id(1).to(tl.int64), sizes[1], tl.arange(0, HEAD_DIM)
    rotation = tl.load(signs + coordinate[:, None] * HEAD_DIM + coordinate)
    if centres is not None:
        centre = tl.load(centres + 2 * flat_head * HEAD_DIM + coordinate[:, None]).to(tl.float32)
        rotated_centre = tl.sum(centre * rotation, 0, keep_dims=True)
    group = tl.program_id(0) * _GROUPS + tl.arange(0, _GROUPS)[None, :]
    sums, counts = tl.zeros([HEAD_DIM, _GROUPS], tl.float32), tl.zeros([KEY_TILE, _GROUPS], tl.float32)
    TILES: tl.constexpr = _GROUPS * GROUP // KEY_TILE
    for step in range(TILES):
        tile = tl.program_id(0) * TILES + step
        position = tile * KEY_TILE + tl.arange(0, KEY_TILE)[:, None]
        offsets, is_token = _find_tokens(position, source, flat_head, sizes)
        vectors = tl.load(x + offsets + coordinate, is_token, other=0.0)
        if means is not None:  # The tensor cores sum the groups in far fewer instructions than a reduction takes.
            members = (is_token & (position < masked) & (position // GROUP == group)).to(tl.float32)
            sums, counts = tl.dot(vectors.T, members.to(vectors.dtype), sums), counts + members
        rotated = tl.dot(vectors, rotation)
        if centres is None:
            scale = tl.max(tl.abs(rotated), 1, keep_dims=True) / _INT8_LIMIT + 1e-30
            tl.store(scales + flat_head * seq_len + position, scale / HEAD_DIM, position < seq_len)
        else:
            rotated -= rotated_centre
            scale = tl.max(tl.where(is_token, tl.max(tl.abs(rotated), 1, keep_dims=True), 0.0)) / _INT8_LIMIT + 1e-30
            tl.store(scales + 2 * (flat_head * tl.cdiv(seq_len, KEY_TILE) + tile), scale, tile * KEY_TILE < seq_len)
        rounded = _to_int8(rotated * tl.where(is_token, 1 / scale, 0.0))
        tl.store(out + (flat_head * seq_len + position) * out_stride + coordinate, rounded, position < seq_len)
    if means is not None:
        places = (flat_head * num_groups + group) * HEAD_DIM + coordinate[:, None]
        tl.store(means + places, sums / tl.maximum(tl.sum(counts, 0, keep_dims=True), 1.0), group < num_groups)


@with_fast_launch
@triton.jit(do_not_specialize=[*_SIZES, "masked"])
def _int8_kernel(
    q, k, q_strides, k_strides, q_order, k_order, key_mask, log2_counts, centres, signs, out_q, out_k, out_stride,
    query_scales, tile_scales, mean_q, mean_k, num_heads, seq_len, mask_start, masked, num_groups,
    HEAD_DIM: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    shared = signs, out_stride, (num_heads, seq_len, mask_start), masked, num_groups
    if tl.program_id(2) == 0:
        _round_to_int8(
            q, (q_strides, q_order, None, None), None, (out_q, query_scales, mean_q), shared, HEAD_DIM, GROUP
        )
    else:
        keys = k_strides, k_order, key_mask, log2_counts
        _round_to_int8(k, keys, centres, (out_k, tile_scales, mean_k), shared, HEAD_DIM, GROUP)


def in_int8(
    given: Operands,
    centres: Tensor,
    padding: tuple[Tensor | None, Tensor | None] = (None, None),
    gathering: tuple[Tensor, Tensor, Operands, int, int] | None = None,
    overwrites: bool = False,
) -> Operands:
    """`given`, with its queries and keys rounded.

    Args:
        padding: The tokens' key mask, or the groups' log2 counts. Padding must not count in a scale.
        gathering: The contiguous orders of the queries and of the keys, where their groups' means go, the number of
            tokens that are pooled, and the group size, which is 16 or 32.
        overwrites: Whether each token of the contiguous `given` is rounded into the first half of its own memory.
    """
    q_order, k_order, means, masked, group_size = gathering or (None, None, None, 0, 32)
    (batch, num_heads, _, head_dim), num_groups = centres.shape, means.k.shape[2] if means else 0
    seq_len = given.k.shape[2] if q_order is None else q_order.shape[1]
    if overwrites:
        q, k = (x.view(torch.int8)[..., :head_dim] for x in given[:2])
    else:
        q, k = centres.new_empty(2, batch, num_heads, seq_len, head_dim, dtype=torch.int8)
    query_scales = centres.new_empty(batch, num_heads, seq_len, dtype=torch.float32)
    tile_scales = query_scales.new_empty(batch, num_heads, cdiv(seq_len, KEY_TILE.value), 2)
    programs = cdiv(max(cdiv(seq_len, group_size), num_groups), _GROUPS.value)
    _int8_kernel[programs, batch * num_heads, 2](
        *given[:2], given.q.stride()[:3], given.k.stride()[:3], q_order, k_order, *padding, centres,
        hadamard(head_dim, centres.device, centres.dtype), q, k, head_dim << overwrites, query_scales, tile_scales,
        *means[:2] if means else (None, None), num_heads, seq_len, _mask_start(padding[0], seq_len), masked, num_groups,
        HEAD_DIM=head_dim, GROUP=group_size, num_warps=4, num_stages=3 if is_hopper(centres.device) else 1,
    )  # fmt: skip
    return Operands(q, k, given.v, query_scales, tile_scales, centres)


@triton.jit
def store_in_fp8(values, is_token, centres, out, tile_scales, flat_head, seq_len):
    """Round tile `program_id(0)` of one head, which is (KEY_TILE, head dim), and transpose it."""
    HEAD_DIM: tl.constexpr = values.shape[1]
    tile, coordinate = flat_head * tl.cdiv(seq_len, KEY_TILE) + tl.program_id(0), tl.arange(0, HEAD_DIM)
    centred = tl.where(is_token, values - tl.load(centres + (2 * flat_head + 1) * HEAD_DIM + coordinate), 0)
    scale = tl.maximum(tl.max(tl.max(tl.abs(centred), 1), 0).to(tl.float32) / _FP8_LIMIT, _LEAST_VALUE_SCALE)
    tl.store(tile_scales + 2 * tile + 1, scale)
    places = (tile * HEAD_DIM + coordinate[:, None]) * KEY_TILE + tl.arange(0, KEY_TILE)
    tl.store(out + places, (in_fp8_order(centred.T).to(tl.float32) * (1 / scale)).to(tl.float8e4nv))


@with_fast_launch
@triton.jit(do_not_specialize=_SIZES)
def _fp8_kernel(
    v, strides, key_mask, log2_counts, centres, out, tile_scales, num_heads, seq_len, mask_start, HEAD_DIM: tl.constexpr
):
    flat_head, position = tl.program_id(1).to(tl.int64), tl.program_id(0) * KEY_TILE + tl.arange(0, KEY_TILE)[:, None]
    source, sizes = (strides, None, key_mask, log2_counts), (num_heads, seq_len, mask_start)
    offsets, is_token = _find_tokens(position, source, flat_head, sizes)
    values = tl.load(v + offsets + tl.arange(0, HEAD_DIM), is_token, other=0.0)
    store_in_fp8(values, is_token, centres, out, tile_scales, flat_head, seq_len)


def dtype_beside_int8(v: Tensor) -> torch.dtype:
    """Of values that stay in 16 bits. bfloat16 spares the running maximum, and loses far less than the int8 keys do."""
    return torch.bfloat16 if v.is_cuda else v.dtype  # Triton's interpreter has no bfloat16 arithmetic.


def empty_fp8_values(k: Tensor) -> Tensor:
    batch, num_heads, seq_len, head_dim = k.shape
    shape = batch, num_heads, cdiv(seq_len, KEY_TILE.value) * head_dim, KEY_TILE.value
    return k.new_empty(shape, dtype=torch.float8_e4m3fn)


def _quantise(
    given: Operands,
    centres: Tensor,
    rounds_values: bool,
    padding: tuple[Tensor | None, Tensor | None],
    overwrites: bool = False,
) -> Operands:
    result, (batch, num_heads, seq_len, head_dim) = in_int8(given, centres, padding, None, overwrites), given.k.shape
    result = result._replace(v=empty_fp8_values(given.k) if rounds_values else given.v.to(dtype_beside_int8(given.v)))
    if rounds_values:
        _fp8_kernel[cdiv(seq_len, KEY_TILE.value), batch * num_heads](
            given.v, given.v.stride()[:3], *padding, centres, result.v, result.tile_scales, num_heads, seq_len,
            _mask_start(padding[0], seq_len), HEAD_DIM=head_dim, num_warps=8,
        )  # fmt: skip
    return result


def quantise_all(
    tokens: Operands, groups: Groups | None, key_mask: Tensor | None, rounds_values: bool, overwrites: bool = False
) -> tuple[Operands, Groups | None]:
    centres = find_centres(tokens.k, tokens.v, key_mask)
    rounded = _quantise(tokens, centres, rounds_values, (key_mask, None), overwrites)
    return rounded, groups and quantise_groups(groups, centres, rounds_values)


def quantise_groups(groups: Groups, centres: Tensor, rounds_values: bool) -> Groups:
    return groups._replace(means=_quantise(groups.means, centres, rounds_values, (None, groups.log2_counts)))
