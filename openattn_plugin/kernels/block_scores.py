"""Sparse prefill's scores, as `prefill.selection` defines them. Bound by the exponentials.

A program takes the sampled queries of a few rows of one head. It stores their mass in each block as it passes over the
keys. Only then does it know their normalisers, so it reads the masses back to score the blocks.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.block_sparse.causal import BLOCK_SIZE
from sparseattn_core.block_sparse.kernels import tiles
from sparseattn_core.block_sparse.kernels.products import NO_LOGIT, load_tile
from sparseattn_core.jit import cdiv, with_fast_launch

_BLOCK, _QUERIES, _READ_BACK = tl.constexpr(BLOCK_SIZE), tl.constexpr(128), tl.constexpr(32)


@triton.jit
def _add_block(softmax, queries, k, kv_head, block, positions, masses, scale):
    """`positions` are the queries', or None if they all follow the block. Logits are in base 2."""
    products = tl.dot(queries, load_tile(k, 0, kv_head, block * _BLOCK).T)
    if positions is not None:
        products = tl.where(tl.arange(0, _BLOCK)[None, :] + block * _BLOCK <= positions[:, None], products, NO_LOGIT)
    largest = tl.max(products, 1) * scale
    exponents = products * scale - largest[:, None]
    if positions is not None:  # Fused with the product, NO_LOGIT less itself isn't zero.
        exponents = tl.where(products > NO_LOGIT, exponents, NO_LOGIT)
    total = tl.sum(tl.exp2(exponents), 1)
    tl.store(masses + block * _QUERIES + tl.arange(0, _QUERIES), largest + tl.log2(tl.maximum(total, 1.0)))
    denominator, running_max = softmax
    new_max = tl.maximum(running_max, largest)
    return denominator * tl.exp2(running_max - new_max) + total * tl.exp2(largest - new_max), new_max


@with_fast_launch
@triton.jit(do_not_specialize=["num_rows", "blocks"])
def _block_scores_kernel(
    q, k, positions, masses, scores, scale, num_rows, blocks, KV_GROUP: tl.constexpr, SAMPLES: tl.constexpr
):
    ROWS: tl.constexpr = _QUERIES // SAMPLES
    tile, kv_head = tl.num_programs(1) - 1 - tl.program_id(1), tl.program_id(2)  # The longest rows start first.
    head, sample = kv_head * KV_GROUP + tl.program_id(0), tile * _QUERIES + tl.arange(0, _QUERIES)
    masses += (head * tl.num_programs(1) + tile).to(tl.int64) * blocks * _QUERIES
    queries, first = load_tile(q, 0, head, tile * _QUERIES), blocks - num_rows + tile * ROWS
    softmax = tl.zeros([_QUERIES], tl.float32), tl.full([_QUERIES], NO_LOGIT, tl.float32)
    for block in range(first):
        softmax = _add_block(softmax, queries, k, kv_head, block, None, masses, scale)
    end, own_positions = tl.minimum(first + ROWS, blocks), tl.load(positions + sample, sample < num_rows * SAMPLES, 0)
    for block in tl.range(first, end, num_stages=1):
        softmax = _add_block(softmax, queries, k, kv_head, block, own_positions, masses, scale)
    tl.debug_barrier()

    normalisers, row = softmax[1] + tl.log2(softmax[0]), tile * ROWS + tl.arange(0, ROWS)[None, :]
    for start in tl.range(0, end, _READ_BACK, num_stages=1):
        column = tl.arange(0, _READ_BACK)[:, None] + start
        mass = tl.load(masses + column * _QUERIES + tl.arange(0, _QUERIES)[None, :], column < end, NO_LOGIT)
        squares = tl.sum(tl.exp2(2 * (mass - normalisers[None, :])).reshape(_READ_BACK, ROWS, SAMPLES), 2)
        places = (head * num_rows + row).to(tl.int64) * blocks + column
        tl.store(scores + places, tl.sqrt(squares / SAMPLES), (column < end) & (row < num_rows))


def score_blocks_triton(q: Tensor, k: Tensor, positions: Tensor, scale: float) -> Tensor:
    (num_rows, samples), blocks, kv_group = positions.shape, cdiv(k.shape[1], BLOCK_SIZE), len(q) // len(k)
    num_tiles, scores = cdiv(q.shape[1], _QUERIES.value), q.new_zeros(len(q), num_rows, blocks, dtype=torch.float32)
    masses = scores.new_empty(len(q), num_tiles, blocks, _QUERIES.value)
    queries, keys = (tiles.token_descriptor(tiles.aligned(x[None]), BLOCK_SIZE) for x in (q, k))
    _block_scores_kernel[kv_group, num_tiles, len(k)](
        queries, keys, positions, masses, scores, scale * math.log2(math.e), num_rows, blocks,
        KV_GROUP=kv_group, SAMPLES=samples, num_warps=8, num_stages=2,
    )  # fmt: skip
    return scores
