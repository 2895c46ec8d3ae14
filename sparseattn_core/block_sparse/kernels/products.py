"""A tile's two matrix products, in 16 bits or in 8, for every kernel that attends.

FP8 has too little range for all of a query's weights, so each tile's are measured from its own largest logit. The
tensor cores also sum FP8 products with only about 14 bits, so each tile's sum is added to the others in float32.
"""

import triton
import triton.language as tl

from sparseattn_core.block_sparse.kernels import constants

KEY_TILE = tl.constexpr(constants.KEY_TILE)
FP8_HEADROOM = tl.constexpr(8)  # log2 of a tile's largest weight in FP8.
NO_LOGIT = tl.constexpr(-1e30)  # Finite, so that a tile with no valid key gives no NaN.
_DEEPEST_TILE = tl.constexpr(24)  # Sums are kept in the units of the last tile, so those can't be far too small.


@triton.jit
def load_tile(x, batch, head, start):
    tile = x.load([batch, head, start, 0])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def scales_of_head(tile_scales, flat_head, seq_len):
    return tile_scales + 2 * flat_head * tl.cdiv(seq_len, KEY_TILE)


@triton.jit
def scale_of_queries(query_scales, flat_head, positions, seq_len):
    return tl.load(query_scales + flat_head.to(tl.int64) * seq_len + tl.minimum(positions, seq_len - 1))


@triton.jit
def key_products(queries, k, tile_scales, batch, head, start, scale):
    """For the key tile at `start`, and what turns them into logits. `tile_scales` are the head's, or None."""
    if tile_scales is not None:
        scale *= tl.load(tile_scales + start // KEY_TILE * 2)
    return tl.dot(queries, load_tile(k, batch, head, start).T), scale


@triton.jit
def in_fp8_order(x):
    """Shuffle the columns of each 16 keys, in the weights and in the transposed values alike.

    A thread holds the logits of keys 0, 1, 8 and 9, and must give the FP8 product four neighbours. Declaring those to
    be neighbours spares an exchange between threads.
    """
    return x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])


@triton.jit
def fp8_value_products(weights, v, tile_scales, batch, head, start):
    """For the FP8 tile at `start`, and their scale."""
    tile = start // KEY_TILE
    values = v.load([batch, head, tile * v.block_shape[2], start - tile * KEY_TILE])
    sums = tl.dot(in_fp8_order(weights).to(tl.float8e4nv), values.reshape(values.shape[2], values.shape[3]).T)
    return sums, tl.load(tile_scales + tile * 2 + 1)


@triton.jit
def fp8_reference(largest, running_max):
    """The logit that a tile's FP8 weights are measured from, and the new running maximum."""
    running_max = tl.maximum(running_max, largest)
    return tl.maximum(largest, running_max - _DEEPEST_TILE) - FP8_HEADROOM, running_max
