"""The method's equations, with whole attention matrices."""

import math

import torch


def random_mask(*leading, blocks, density=0.4, device="cpu"):
    scores = torch.rand(*leading, blocks, blocks, device=device)
    return (scores < density) | (scores == scores.amin(-1, keepdim=True))


def branch_logits(q, k, v, mask, block_size, group_size, compensation, exact_tokens=0, key_mask=None):
    """The kept logits, the pooled logits without their bias, the log of each group's count, and the pooled values."""
    batch, _, tokens, head_dim = q.shape
    masked = tokens - exact_tokens
    position = torch.arange(tokens, device=q.device)
    is_exact = position >= masked
    valid_mask = torch.ones(batch, tokens, dtype=torch.bool, device=q.device) if key_mask is None else key_mask
    block = (position // block_size).clamp(max=mask.shape[-1] - 1)
    is_kept = mask[..., block, :][..., block] | is_exact[:, None] | is_exact
    kept = (q @ k.mT / math.sqrt(head_dim)).masked_fill(~(is_kept & valid_mask[:, None, None]), -math.inf)

    group = torch.where(is_exact, math.ceil(masked / group_size) + position - masked, position // group_size)
    in_group = group == torch.arange(int(group.max()) + 1, device=q.device)[:, None]
    members = (in_group & valid_mask[:, None, None]).to(q.dtype)
    counts = members.sum(-1, keepdim=True)
    pooled_k, pooled_v = (members @ x / counts.clamp(min=1) for x in (k, v))
    pooled = (q @ pooled_k.mT / math.sqrt(head_dim)).masked_fill(is_exact[:, None], -math.inf)
    if compensation == "disjoint":
        pooled = pooled.masked_fill(is_kept[..., in_group.byte().argmax(-1)], -math.inf)
    if compensation == "none":
        pooled = torch.full_like(pooled, -math.inf)
    return kept, pooled, counts.log().mT, pooled_v


def single_softmax(q, k, v, *arguments, **options):
    kept, pooled, log_counts, pooled_v = branch_logits(q, k, v, *arguments, **options)
    return torch.cat([kept, pooled + log_counts], -1).softmax(-1) @ torch.cat([v, pooled_v], -2)


def mass_by_token(q, k, block_size, exact_tokens=0, key_mask=None):
    batch, heads, tokens, head_dim = q.shape
    masked = tokens - exact_tokens
    blocks = math.ceil(masked / block_size)
    q, k = q.cpu().double(), k.cpu().double()
    valid_mask = torch.ones(batch, tokens, dtype=torch.bool) if key_mask is None else key_mask.cpu()
    mass = torch.zeros(batch, heads, blocks, blocks, dtype=torch.float64)
    for b in range(batch):
        queries = valid_mask[b, :masked].nonzero()[:, 0]
        for i in queries.tolist():
            logits = (k[b] @ q[b, :, i, :, None])[..., 0] / math.sqrt(head_dim)
            weights = logits.masked_fill(~valid_mask[b], -math.inf).softmax(-1)[:, :masked]
            block_queries = (queries // block_size == i // block_size).sum()
            mass[b, :, i // block_size].index_add_(1, torch.arange(masked) // block_size, weights / block_queries)
    return mass


def error_by_block(queries, k, v, query_weights, outlet, pattern, exact_tokens, key_mask):
    queries, k, v, outlet = (x.double() for x in (queries, k, v, outlet))
    masked, scale = k.shape[2] - exact_tokens, k.shape[3] ** -0.5
    logits = (queries @ k.mT * scale).masked_fill(~key_mask[:, None, None], -math.inf)
    weights, normaliser = logits.softmax(-1), logits.logsumexp(-1, keepdim=True)
    dense, columns = weights @ v, []
    for block in torch.arange(masked).split(pattern.block_size):
        delta = weights[..., block] @ v[:, :, block] - weights[..., block].sum(-1, keepdim=True) * dense
        for group in block.split(pattern.group_size) if pattern.compensation != "none" else ():
            mean_k, mean_v = (x[:, :, group].mean(2, keepdim=True) for x in (k, v))
            delta -= (len(group) * (queries @ mean_k.mT * scale - normaliser).exp()).clamp(max=4) * (mean_v - dense)
        columns.append(((delta @ outlet).square().sum(-1) * query_weights[:, None]).unflatten(-1, (-1, 16)).sum(-1))
    return torch.stack(columns, dim=-1)
