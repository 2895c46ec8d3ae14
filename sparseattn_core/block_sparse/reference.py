"""Hybrid attention in PyTorch: differentiable, on any device, in memory linear in the tokens.

Every key that a query block might need is laid out in one table of blocks: the pooled groups, then the exact tokens,
then the masked tokens. Each has a logit bias. A query block gathers its blocks and runs one softmax over them.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sparseattn_core.block_sparse.blocks import count_blocks, needs_gradients, split_blocks, valid_tokens
from sparseattn_core.block_sparse.pattern import Pattern
from sparseattn_core.block_sparse.quantisation import centre_of, rounded_keys, rounded_queries, rounded_values
from sparseattn_core.devices import chunk_rows
from sparseattn_core.precision import wide_dtype


def pool_torch(x: Tensor, valid_mask: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Each group's mean valid token (batch, heads, groups, size), and the log of their count (batch, groups)."""
    wide = wide_dtype(x)
    counts = split_blocks(valid_mask, group_size, -1).sum(-1).to(wide)
    sums = split_blocks(x.where(valid_mask[:, None, :, None], 0), group_size, -2).sum(-2, dtype=wide)
    return (sums / counts.clamp(min=1)[:, None, :, None]).to(x.dtype), counts.log().to(x.dtype)


def _rounding(k: Tensor, v: Tensor, valid_mask: Tensor, pattern: Pattern) -> Callable[..., tuple[Tensor, Tensor]]:
    """From these keys and values, or their groups, to what is multiplied."""

    def multiplied(keys: Tensor, values: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
        return (
            rounded_keys(keys, is_valid, centre_of(k, valid_mask)) if pattern.rounds_keys else keys,
            rounded_values(values, is_valid, centre_of(v, valid_mask)) if pattern.rounds_values else values,
        )

    return multiplied


def _tables(k: Tensor, v: Tensor, valid_mask: Tensor, pattern: Pattern, masked: int) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values (batch, heads, blocks, block size, head dim), and their bias (batch, blocks, block size)."""
    bias, multiplied = valid_mask.to(k.dtype).log(), _rounding(k, v, valid_mask, pattern)
    # The paper pools every token, so each counts twice. An exact token is a group of its own.
    doubling = math.log(2) if pattern.compensation == "paper" else 0.0
    exact_k, exact_v = multiplied(k, v, valid_mask)
    parts = [
        (exact_k[:, :, masked:], exact_v[:, :, masked:], bias[:, masked:] + doubling),
        (exact_k[:, :, :masked], exact_v[:, :, :masked], bias[:, :masked]),
    ]
    if pattern.compensation != "none":
        pooled_k, log_counts = pool_torch(k[:, :, :masked], valid_mask[:, :masked], pattern.group_size)
        pooled_v, _ = pool_torch(v[:, :, :masked], valid_mask[:, :masked], pattern.group_size)
        parts.insert(0, (*multiplied(pooled_k, pooled_v, log_counts >= 0), log_counts))
    keys, values, biases = zip(*parts, strict=True)
    return (
        torch.cat([split_blocks(x, pattern.block_size, -2) for x in keys], dim=2),
        torch.cat([split_blocks(x, pattern.block_size, -2) for x in values], dim=2),
        torch.cat([split_blocks(x, pattern.block_size, -1, -math.inf) for x in biases], dim=1),
    )


def hybrid_attention_torch(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, pattern: Pattern, exact_tokens: int, key_mask: Tensor | None
) -> Tensor:
    batch, num_heads, seq_len, head_dim = q.shape
    block_size, masked, blocks = pattern.block_size, seq_len - exact_tokens, mask.shape[-1]
    q, valid_mask = rounded_queries(q) if pattern.rounds_keys else q, valid_tokens(k, key_mask)
    keys, values, biases = _tables(k, v, valid_mask, pattern, masked)
    table_blocks = keys.shape[2]
    keys, values = keys.flatten(0, 2), values.flatten(0, 2)
    queries = split_blocks(q[:, :, :masked], block_size, -2).flatten(0, 2)
    kept = mask.expand(batch, num_heads, -1, -1).flatten(0, 2)
    needed = F.pad(kept, (table_blocks - blocks, 0), value=True)
    groups = torch.arange(count_blocks(masked, pattern.group_size), device=q.device)
    block_of_group = groups * pattern.group_size // block_size

    def attend_rows(rows: Tensor, width: int) -> Tensor:
        is_needed, chosen = (x[:, :width] for x in needed[rows].byte().sort(descending=True, stable=True))
        bias = biases[rows[:, None] // (num_heads * blocks), chosen].masked_fill(is_needed[..., None] == 0, -math.inf)
        bias = bias.flatten(1)
        if pattern.compensation == "disjoint":
            bias[:, : len(groups)].masked_fill_(kept[rows][:, block_of_group], -math.inf)
        chosen = (rows[:, None] // blocks * table_blocks + chosen).flatten()
        row_k, row_v = (x.index_select(0, chosen).view(len(rows), 1, -1, head_dim) for x in (keys, values))
        return F.scaled_dot_product_attention(queries[rows, None], row_k, row_v, bias[:, None, None])[:, 0]

    # Rows of like length share a chunk, so that little of it is filler.
    widths, order = needed.sum(-1).sort(descending=True)
    chunks, start, width_list = [], 0, widths.tolist()
    is_tracked = needs_gradients(q, k, v)
    while start < len(order):
        width = width_list[start]
        rows = order[start : start + chunk_rows(width * block_size * head_dim, q.device)]
        # Saved for the backward pass, the gathered blocks would add up to a tokens × tokens matrix.
        run = checkpoint(attend_rows, rows, width, use_reentrant=False) if is_tracked else attend_rows(rows, width)
        chunks.append(run)
        start += len(rows)
    out = torch.cat(chunks)[order.argsort()].view(batch, num_heads, -1, head_dim)[:, :, :masked]
    if exact_tokens:
        all_k, all_v = _rounding(k, v, valid_mask, pattern)(k, v, valid_mask)
        exact_out = F.scaled_dot_product_attention(q[:, :, masked:], all_k, all_v, valid_mask[:, None, None])
        out = torch.cat([out, exact_out], dim=2)
    return out
