"""The paper's error gate and water filling: how wrong a proxy may be, and how many tokens its cluster reads."""

import math

import torch
from torch import Tensor

from openattn_plugin.kernels.constants import NO_ERROR


def error_gate(q: Tensor, counts: Tensor, key_sums: Tensor, square_sums: Tensor) -> Tensor:
    """log ε (..., clusters), for queries (..., head dim) that include the softmax's scale."""
    sizes = counts.clamp(min=1)[..., None]
    means = key_sums / sizes
    mean_logits = (means @ q[..., None])[..., 0]
    variances = ((square_sums / sizes - means.square()).clamp(min=0) @ q.square()[..., None])[..., 0]
    log_errors = counts.log() + mean_logits + variances / 2 + torch.erf(variances.sqrt() / math.sqrt(2)).log()
    return log_errors.where((counts > 1) & (variances > 0), NO_ERROR)


def water_fill(log_errors: Tensor, counts: Tensor, total: Tensor) -> Tensor:
    """Whole quotas min(count, λ·ε) (..., clusters) that sum to `total` (..., 1), or to all the tokens if fewer."""
    # A cluster is full if, at the λ that just fills it, the quotas are still within the total.
    relative = (log_errors[..., None, :] - log_errors[..., None]).clamp(-80, 80).exp()
    is_full = torch.minimum(counts[..., None] * relative, counts[..., None, :]).sum(-1) <= total
    is_full |= counts.sum(-1, keepdim=True) <= total
    left = total - (counts * is_full).sum(-1, keepdim=True)
    shares = left * log_errors.masked_fill(is_full, -math.inf).softmax(-1).nan_to_num()
    quotas = torch.where(is_full, counts, torch.minimum(shares.floor().to(counts.dtype), counts))

    has_room = quotas < counts
    ranks = log_errors.masked_fill(~has_room, -math.inf).argsort(descending=True, stable=True).argsort()
    return quotas + (has_room & (ranks < total - quotas.sum(-1, keepdim=True)))
