"""The steps of run-time selection that follow the regrouping, in PyTorch. `kernels/mean_queries.py` has their kernels.

Tensors are one sample's, (heads, tokens or groups, head dim). Logits are in base 2, and `scale` gives them from the
products.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sinksparse_plugin.kernels.constants import GROUPS_IN_BLOCK, MASS_WEIGHT
from sinksparse_plugin.kernels.sorted_keys import SortedKeys
from sinksparse_plugin.selection.regrouping import take
from sparseattn_core.block_sparse.bits import pack_bits
from sparseattn_core.block_sparse.blocks import split_blocks
from sparseattn_core.devices import chunk_rows
from sparseattn_core.precision import at_least_float32

_NO_LOGIT = -1e30  # Finite, so that a sample with no valid key gets zeros.


def gather_groups(x: Tensor, order: Tensor, masked: int, group_size: int, num_groups: int) -> tuple[Tensor, ...]:
    """`x` in this order, and each group's mean, total variance, and log2 of its number of tokens."""
    in_order, room = take(x, order), (0, num_groups * group_size - masked)
    groups = split_blocks(F.pad(at_least_float32(in_order[:, :masked]), (0, 0, *room)), group_size, -2)
    is_token = split_blocks(F.pad(order[0, :masked] >= 0, room), group_size, -1)
    counts = is_token.sum(-1).to(groups)
    means = groups.sum(2) / counts.clamp(min=1)[:, None]
    variances = ((groups - means[:, :, None]).square().sum(-1) * is_token).sum(-1) / counts.clamp(min=1)
    return in_order, means.to(x.dtype), variances, counts.log2()


def _chunks(mean_q: Tensor, k: Tensor) -> list[slice]:
    step = GROUPS_IN_BLOCK * chunk_rows(GROUPS_IN_BLOCK * k.shape[0] * k.shape[1], k.device)
    return [slice(start, start + step) for start in range(0, mean_q.shape[1], step)]


def _logits(q: Tensor, k: Tensor, scale: float, is_seen: Tensor) -> Tensor:
    return (at_least_float32(q) * scale @ k.mT).where(is_seen, _NO_LOGIT)


def _softmax2(logits: Tensor) -> Tensor:
    return (logits * math.log(2)).softmax(-1)


def attend_densely(mean_q: Tensor, keys: SortedKeys, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mean queries' outputs, log2 of their softmax denominators, and log2 of each block's part of those."""
    k, v, valid_mask, results = at_least_float32(keys.k), at_least_float32(keys.v), keys.order >= 0, []
    for chunk in _chunks(mean_q, k):
        logits = _logits(mean_q[:, chunk], k, scale, valid_mask)
        weights = _softmax2(logits)
        normalisers = logits.amax(-1) - weights.amax(-1).log2()
        masses = split_blocks(weights[..., : keys.masked], keys.block_size, -1).sum(-1)
        results.append((weights @ v, normalisers, masses.log2() + normalisers[..., None]))
    outputs, normalisers, log_masses = (torch.cat(parts, dim=1) for parts in zip(*results, strict=True))
    return outputs, normalisers, log_masses


def score_blocks(
    mean_q: Tensor,
    spreads: Tensor,
    dense: tuple[Tensor, Tensor, Tensor],
    keys: SortedKeys,
    scale: float,
) -> Tensor:
    """(heads, rows, blocks): the error that is expected from pooling each block, once the correction has been added.

    For a mean query with output o, a block has the softmax mass m, and its pooled groups have m̂. Its score is
    spread · ((m − m̂)² + m² / 10) · E‖v − o‖². The correction removes the error of the mean query itself, and what is
    left grows with the `spreads`: the variance of a group's logits about the mean query's.
    """
    outputs, normalisers, log_masses = dense
    pooled_k, pooled_v, log2_counts = at_least_float32(keys.pooled_k), at_least_float32(keys.pooled_v), keys.log2_counts
    num_blocks, counts = log_masses.shape[-1], log2_counts.exp2()

    def by_block(x: Tensor) -> Tensor:
        return split_blocks(x, GROUPS_IN_BLOCK, -1).sum(-1)[..., :num_blocks]

    masses = (log_masses - normalisers[..., None]).exp2()
    pooled_masses = by_block(
        (at_least_float32(mean_q) * scale @ pooled_k.mT + log2_counts - normalisers[..., None]).exp2()
    )
    distances = torch.cdist(outputs, pooled_v).square() + keys.value_variances[:, None]
    distances = by_block(distances * counts) / by_block(counts).clamp(min=1)
    errors = spreads[..., None] * ((masses - pooled_masses).square() + MASS_WEIGHT * masses.square()) * distances
    return by_block(errors.mT).mT


def attend_hybrid(mean_q: Tensor, keys: SortedKeys, kept: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The mean queries' outputs under their rows of the mask `kept` (heads, rows, blocks), and that mask's bits."""
    k, v, pooled_k, pooled_v = map(at_least_float32, (keys.k, keys.v, keys.pooled_k, keys.pooled_v))
    log2_counts, valid_mask, masked, block_size = keys.log2_counts, keys.order >= 0, keys.masked, keys.block_size
    bits, outputs = pack_bits(kept[None]), []
    kept = F.pad(kept, (0, len(log2_counts) // GROUPS_IN_BLOCK - kept.shape[1]) * 2).repeat_interleave(
        GROUPS_IN_BLOCK, 1
    )
    for chunk in _chunks(mean_q, k):
        is_exact = F.pad(
            kept[:, chunk].repeat_interleave(block_size, 2)[..., :masked], (0, k.shape[1] - masked), value=True
        )
        is_pooled = ~kept[:, chunk].repeat_interleave(GROUPS_IN_BLOCK, 2) & log2_counts.isfinite()
        exact_logits = _logits(mean_q[:, chunk], k, scale, is_exact & valid_mask)
        pooled_logits = _logits(mean_q[:, chunk], pooled_k, scale, is_pooled) + log2_counts.clamp(min=0)
        weights = _softmax2(torch.cat([exact_logits, pooled_logits], dim=-1))
        outputs.append(weights[..., : k.shape[1]] @ v + weights[..., k.shape[1] :] @ pooled_v)
    return torch.cat(outputs, dim=1), bits


def scatter_corrected(
    out: Tensor, dense: Tensor, hybrid: Tensor, order: Tensor, masked: int, group_size: int, num_queries: int
) -> Tensor:
    """`out` (tokens, heads, head dim) in the model's order, with each group's correction added."""
    corrections = (dense - hybrid).repeat_interleave(group_size, 1)[:, :masked]
    corrected = (out.transpose(0, 1) + F.pad(corrections, (0, 0, 0, len(out) - masked))).to(out.dtype)
    return take(corrected, order[:, :num_queries].argsort()).transpose(0, 1)
