"""The method's equations, with whole attention matrices."""

import math

import torch


def random_mask(*leading, blocks, density=0.4, device="cpu"):
    scores = torch.rand(*leading, blocks, blocks, device=device)
    return (scores < density) | (scores == scores.amin(-1, keepdim=True))


def branch_logits(q, k, v, mask, block_size, group_size, compensation, exact_tokens=0, key_mask=None):
    """The kept logits, the pooled logits without their bias, the log of each group's count, and the pooled values."""
    batch, _, tokens, head_size = q.shape
    masked = tokens - exact_tokens
    position = torch.arange(tokens, device=q.device)
    is_exact = position >= masked
    is_real = torch.ones(batch, tokens, dtype=torch.bool, device=q.device) if key_mask is None else key_mask
    block = (position // block_size).clamp(max=mask.shape[-1] - 1)
    is_kept = mask[..., block, :][..., block] | is_exact[:, None] | is_exact
    kept = (q @ k.mT / math.sqrt(head_size)).masked_fill(~(is_kept & is_real[:, None, None]), -math.inf)

    group = torch.where(is_exact, math.ceil(masked / group_size) + position - masked, position // group_size)
    in_group = group == torch.arange(int(group.max()) + 1, device=q.device)[:, None]
    members = (in_group & is_real[:, None, None]).to(q.dtype)
    counts = members.sum(-1, keepdim=True)
    pooled_k, pooled_v = (members @ x / counts.clamp(min=1) for x in (k, v))
    pooled = (q @ pooled_k.mT / math.sqrt(head_size)).masked_fill(is_exact[:, None], -math.inf)
    if compensation == "disjoint":
        pooled = pooled.masked_fill(is_kept[..., in_group.byte().argmax(-1)], -math.inf)
    if compensation == "none":
        pooled = torch.full_like(pooled, -math.inf)
    return kept, pooled, counts.log().mT, pooled_v


def single_softmax(q, k, v, *arguments, **options):
    kept, pooled, log_counts, pooled_v = branch_logits(q, k, v, *arguments, **options)
    return torch.cat([kept, pooled + log_counts], -1).softmax(-1) @ torch.cat([v, pooled_v], -2)


def mass_by_token(q, k, block_size, exact_tokens=0, key_mask=None):
    batch, heads, tokens, head_size = q.shape
    masked = tokens - exact_tokens
    blocks = math.ceil(masked / block_size)
    q, k = q.cpu().double(), k.cpu().double()
    is_real = torch.ones(batch, tokens, dtype=torch.bool) if key_mask is None else key_mask.cpu()
    mass = torch.zeros(batch, heads, blocks, blocks, dtype=torch.float64)
    for b in range(batch):
        queries = is_real[b, :masked].nonzero()[:, 0]
        for i in queries.tolist():
            logits = (k[b] @ q[b, :, i, :, None])[..., 0] / math.sqrt(head_size)
            weights = logits.masked_fill(~is_real[b], -math.inf).softmax(-1)[:, :masked]
            block_queries = (queries // block_size == i // block_size).sum()
            mass[b, :, i // block_size].index_add_(1, torch.arange(masked) // block_size, weights / block_queries)
    return mass
