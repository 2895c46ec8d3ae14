"""Hybrid attention under a causal mask, for one sequence, with heads that share keys and values.

Blocks are counted from the first key. A row always has its own block, up to each query. Of the blocks before that, it
has the kept ones exactly, and pooled groups for the others.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sparseattn_core.backends import Backend
from sparseattn_core.block_sparse.bits import pack_bits
from sparseattn_core.block_sparse.kernels.constants import GROUPS_IN_BLOCK
from sparseattn_core.block_sparse.kernels.operands import Operands
from sparseattn_core.block_sparse.reference import pool_torch

BLOCK_SIZE = 128
_GROUP_SIZE = BLOCK_SIZE // GROUPS_IN_BLOCK


def attend_causally(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, backend: Backend) -> Tensor:
    """(queries, heads, head dim), for the last keys' queries.

    Args:
        q: (heads, queries, head dim).
        k, v: (KV heads, keys, head dim).
        mask: bool (heads, rows, blocks), for the rows that have queries. Only blocks before a row's own may be true.
    """
    missing = (k.shape[1] - q.shape[1]) % BLOCK_SIZE  # The first row's queries that an earlier call had.
    q = F.pad(q, (0, 0, missing, 0)) if missing else q
    return (_attend_triton if backend == "triton" else _attend_torch)(q, k, v, mask, scale)[missing:]


def _attend_triton(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    from sparseattn_core.block_sparse.kernels import attention, pooling, tiles

    tokens = Operands(*(tiles.aligned(x[None]) for x in (q, k, v)))
    bits = F.pad(pack_bits(mask), (0, 0, mask.shape[2] - mask.shape[1], 0))[None]
    groups = pooling.pool(tokens.k, tokens.v, None, k.shape[1], _GROUP_SIZE)
    return attention.hybrid_attention_triton(
        tokens, groups, (bits, None, None), 0, None, None, None, scale,
        block_size=BLOCK_SIZE, group_size=_GROUP_SIZE, compensation="disjoint", is_causal=True,
    )[0]  # fmt: skip


def _attend_torch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    out, (_, num_rows, blocks) = q.new_empty(q.transpose(0, 1).shape), mask.shape
    valid_mask, kv_group = mask.new_ones(1, k.shape[1]), len(q) // len(k)
    pooled = [pool_torch(x[None], valid_mask, _GROUP_SIZE)[0][0] for x in (k, v)]
    hidden = q.new_full((BLOCK_SIZE, BLOCK_SIZE), -math.inf).triu(1)
    for n, row in enumerate(range(blocks - num_rows, blocks)):
        start, queries = row * BLOCK_SIZE, slice(n * BLOCK_SIZE, (n + 1) * BLOCK_SIZE)
        own_len = min(k.shape[1] - start, BLOCK_SIZE)
        for head, kept in enumerate(mask[:, n, :row]):
            kv_head, groups = head // kv_group, (~kept).repeat_interleave(GROUPS_IN_BLOCK).nonzero()[:, 0]
            tokens = F.pad(kept.repeat_interleave(BLOCK_SIZE), (0, own_len), value=True).nonzero()[:, 0]
            keys, values = (
                torch.cat([means[kv_head].index_select(0, groups), x[kv_head].index_select(0, tokens)])
                for x, means in zip((k, v), pooled, strict=True)
            )
            bias = F.pad(hidden[:own_len, :own_len], (len(keys) - own_len, 0))
            bias[:, : len(groups)] = math.log(_GROUP_SIZE)
            operands = q[None, None, head, queries], keys[None, None], values[None, None]
            out[queries, head] = F.scaled_dot_product_attention(*operands, bias, scale=scale)[0, 0]
    return out
