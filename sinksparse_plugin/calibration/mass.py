"""Exact block mass: how much of each query block's attention goes to each key block."""

import itertools
import math
from typing import cast

import torch
from torch import Tensor

from sparseattn_core.backends import Backend, choose_backend
from sparseattn_core.block_sparse.blocks import (
    check_inputs,
    count_blocks,
    split_blocks,
    unsupported_block_reason,
    valid_tokens,
)
from sparseattn_core.devices import chunk_rows
from sparseattn_core.precision import wide_dtype


@torch.no_grad()
def block_mass(
    q: Tensor,
    k: Tensor,
    block_size: int = 64,
    *,
    exact_tokens: int = 0,
    key_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """m[r, c]: the mean, over the queries of block r, of their softmax weights summed over the keys of block c.

    Takes (batch, heads, tokens, head dim) and gives (batch, heads, blocks, blocks), in float32 or wider. Rows sum
    to 1, less what goes to the last `exact_tokens` tokens, which are in the softmax but in no block. Tokens that are
    False in `key_mask` (batch, tokens) count neither as keys nor as queries.
    """
    return (_operator if torch.compiler.is_compiling() else _block_mass)(
        q, k, block_size, exact_tokens, key_mask, backend
    )


def _block_mass(
    q: Tensor, k: Tensor, block_size: int, exact_tokens: int, key_mask: Tensor | None, backend: str
) -> Tensor:
    check_inputs({"q": q, "k": k}, block_size, exact_tokens, key_mask)
    masked = q.shape[2] - exact_tokens
    valid_mask = valid_tokens(k, key_mask).to(q.device)
    with torch.autocast(q.device.type, enabled=False):
        if (
            choose_backend(cast(Backend, backend), q, k, unsupported_reason=unsupported_block_reason(block_size))[0]
            == "triton"
        ):
            from sinksparse_plugin.kernels.mass import block_sums_triton

            sums = block_sums_triton(q, k, valid_mask, block_size, masked)
        else:
            sums = _block_sums(q, k, valid_mask, block_size, masked)
    queries = split_blocks(valid_mask[:, :masked], block_size, -1).sum(-1)
    return sums.div_(queries.clamp(min=1)[:, None, :, None])


_operator = torch.library.custom_op("sinksparse::block_mass", _block_mass, mutates_args=())


@_operator.register_fake
def _(q: Tensor, k: Tensor, block_size: int, exact_tokens: int, *others: object) -> Tensor:
    blocks = count_blocks(q.shape[2] - exact_tokens, block_size)
    return q.new_empty(*q.shape[:2], blocks, blocks, dtype=wide_dtype(q))


def _block_sums(q: Tensor, k: Tensor, valid_mask: Tensor, block_size: int, masked: int) -> Tensor:
    batch, num_heads, seq_len, head_dim = q.shape
    wide = wide_dtype(q)
    step = block_size * chunk_rows(block_size * seq_len, q.device)
    rows = []
    for b, h in itertools.product(range(batch), range(num_heads)):
        keys, bias = k[b, h].to(wide), valid_mask[b].to(wide).log()
        for start in range(0, masked, step):
            queries = slice(start, min(start + step, masked))
            logits = torch.addmm(bias, q[b, h, queries].to(wide), keys.T, alpha=1 / math.sqrt(head_dim))
            by_key_block = split_blocks(logits.softmax(-1)[:, :masked], block_size, -1).sum(-1)
            rows.append(split_blocks(by_key_block.where(valid_mask[b, queries, None], 0), block_size, -2).sum(-2))
    return torch.cat(rows).unflatten(0, (batch, num_heads, -1))
