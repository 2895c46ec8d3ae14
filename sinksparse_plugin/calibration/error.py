"""Block error: how far a query block's output moves when a key block is left to its pooled groups."""

import itertools
import math

import torch
from torch import Tensor

from sinksparse_plugin.kernels.constants import SAMPLES
from sparseattn_core.backends import Backend, choose_backend
from sparseattn_core.block_sparse.blocks import count_blocks, split_blocks, unsupported_block_reason, valid_tokens
from sparseattn_core.block_sparse.pattern import Pattern
from sparseattn_core.block_sparse.reference import pool_torch
from sparseattn_core.devices import chunk_rows
from sparseattn_core.precision import wide_dtype

POOLED_CAP = 4.0  # On a group's weight. Beyond it the first-order estimate of the error means nothing.


def sample_queries(masked: int, block_size: int, turn: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """`SAMPLES` evenly spaced queries of each block, which shift with `turn`, and the share of a block that each is."""
    starts = torch.arange(0, masked, block_size, device=device)[:, None]
    sizes = (masked - starts).clamp(max=block_size)
    steps = SAMPLES * torch.arange(SAMPLES, device=device) + 7 * turn % SAMPLES
    positions = starts + steps * sizes // SAMPLES**2
    return positions.flatten(), (sizes / (block_size * SAMPLES)).expand_as(positions).flatten()


@torch.no_grad()
def block_error(
    queries: Tensor,
    k: Tensor,
    v: Tensor,
    query_weights: Tensor,
    outlet: Tensor,
    pattern: Pattern,
    exact_tokens: int = 0,
    key_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """e[r, c] = Σ weight · ‖δ·outlet‖² over the sampled queries of block r: (batch, heads, blocks, blocks).

    For a query with weights A and dense output o, δ = Σ_{j∈c} A_j·(v_j − o) − Σ_{G⊂c} Â_G·(v̄_G − o), where Â_G is the
    pooled group's weight under the dense normaliser.

    Args:
        queries: (batch, heads, blocks · SAMPLES, head dim), as `sample_queries` picks them.
        query_weights: (batch, blocks · SAMPLES).
        outlet: (batch, heads, head dim, width): what carries a head's output to where the error is measured.
    """
    with torch.autocast(k.device.type, enabled=False):
        values, scales = _in_outlet_metric(v, outlet)
        masked, valid_mask = k.shape[2] - exact_tokens, valid_tokens(k, key_mask)
        if choose_backend(backend, k, unsupported_reason=unsupported_block_reason(pattern.block_size))[0] == "triton":
            from sinksparse_plugin.kernels.error import block_error_triton

            sizes = pattern.block_size, pattern.group_size, pattern.compensation != "none", POOLED_CAP
            errors = block_error_triton(queries, k, values, query_weights, valid_mask, masked, *sizes)
        else:
            errors = _block_error(queries, k, values, query_weights, valid_mask, masked, pattern)
        return errors.mul_(scales[..., None, None])


def _in_outlet_metric(v: Tensor, outlet: Tensor) -> tuple[Tensor, Tensor]:
    """Values whose squared distances, times each head's scale, are those after the outlet.

    They are centred, which changes no δ, and scaled, so that 16 bits hold what δ depends on.
    """
    wide = wide_dtype(v)
    gram = outlet.to(wide) @ outlet.to(wide).mT
    scales = gram.diagonal(dim1=-2, dim2=-1).sum(-1)
    ridge = 64 * torch.finfo(wide).eps * torch.eye(v.shape[-1], device=v.device, dtype=wide)
    factor = torch.linalg.cholesky_ex(gram / scales.clamp(min=1e-30)[..., None, None] + ridge).L
    return (v - v.mean(2, keepdim=True)) @ factor.to(v.dtype), scales


def _block_error(
    queries: Tensor, k: Tensor, v: Tensor, query_weights: Tensor, valid_mask: Tensor, masked: int, pattern: Pattern
) -> Tensor:
    batch, num_heads, seq_len, head_dim = k.shape
    wide, size = wide_dtype(k), pattern.block_size
    groups = size // pattern.group_size
    (pooled_k, log_counts), (pooled_v, _) = (
        pool_torch(x[:, :, :masked].to(wide), valid_mask[:, :masked], pattern.group_size) for x in (k, v)
    )
    step, rows = SAMPLES * chunk_rows(SAMPLES * seq_len, k.device), []
    for b, h in itertools.product(range(batch), range(num_heads)):
        keys, values = k[b, h].to(wide), v[b, h].to(wide)
        value_blocks, group_blocks = split_blocks(values[:masked], size, -2), split_blocks(pooled_v[b, h], groups, -2)
        for q, sample_weights in zip(queries[b, h].split(step), query_weights[b].split(step), strict=True):
            q = q.to(wide) / math.sqrt(head_dim)
            logits = torch.addmm(valid_mask[b].to(wide).log(), q, keys.T)
            normaliser = logits.logsumexp(-1, keepdim=True)
            weights = logits.sub_(normaliser).exp_()
            pooled = (q @ pooled_k[b, h].T + log_counts[b] - normaliser).exp().clamp(max=POOLED_CAP)
            pooled = split_blocks(pooled * (pattern.compensation != "none"), groups, -1).transpose(0, 1)
            exact = split_blocks(weights[:, :masked], size, -1).transpose(0, 1)
            delta = torch.baddbmm(exact @ value_blocks, pooled, group_blocks, alpha=-1)
            delta -= (exact.sum(-1) - pooled.sum(-1))[..., None] * (weights @ values)
            rows.append((delta.square().sum(-1) * sample_weights).unflatten(1, (-1, SAMPLES)).sum(-1).T)
    return torch.cat(rows).unflatten(0, (batch, num_heads, count_blocks(masked, size)))
