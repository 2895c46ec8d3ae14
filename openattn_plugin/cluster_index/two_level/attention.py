"""One step of the two-level search in PyTorch: the reference for its kernels."""

import torch
from torch import Tensor

from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.cluster_index.two_level.proxies import model_unread
from openattn_plugin.cluster_index.two_level.selection import (
    best_tokens,
    list_pages,
    open_clusters,
    scan_pages,
    weight_levels,
)
from openattn_plugin.cluster_index.two_level.tables import TwoLevelTables
from openattn_plugin.cluster_index.usage import add_usage
from openattn_plugin.kernels.constants import FILL_BITS
from openattn_plugin.kernels.kv_view import KVView
from sparseattn_core.precision import at_least_float32

_NO_LOGIT = -1e30  # Finite, so that a sequence that is all padding so far gets zeros.


def attend_torch(
    q: Tensor, index: TwoLevelTables, kv: KVView, batch: DecodeBatch, usage: Tensor, slots: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output, and the positions read (batch, KV heads, items) with -1 in gaps. `q` includes the softmax's scale.

    Every unread token has its cluster's proxy logit, and its true value. Together those are the whole cluster at that
    logit less the tokens that are read, so a token that is read is weighed by its weight less its proxy's.
    """
    counts, settings = index.counts, batch.settings
    q = q.unflatten(1, (counts.shape[1], -1))
    centres, means, deviations, mean_values = at_least_float32(index.summaries).unbind(2)

    def logits_of(positions: Tensor) -> Tensor:
        keys = at_least_float32(kv.gather(kv.keys, positions, slots))
        return (q @ keys.mT).where(positions[:, :, None] >= 0, _NO_LOGIT)

    fixed = index.fixed_positions(batch).expand(-1, counts.shape[1], -1)
    fixed_logits, mean_logits = logits_of(fixed), q @ means.mT
    log_counts = counts.to(q.dtype).log()[:, :, None]
    in_clusters = (mean_logits + log_counts).clamp(min=_NO_LOGIT).logsumexp(-1, keepdim=True)
    normalisers = torch.cat([fixed_logits, in_clusters], dim=-1).logsumexp(-1, keepdim=True)

    num_fixed = (fixed >= 0).sum(-1, keepdim=True)
    num_valid = num_fixed + counts.sum(-1, keepdim=True)
    allowance = index.allowance(num_valid, num_fixed, index.used_clusters)
    spreads = (q.square() @ deviations.square().mT).sqrt()
    worthwhile, cutoff = weight_levels((in_clusters - normalisers).exp(), allowance, batch.least_weight)
    is_open = open_clusters(mean_logits - normalisers - worthwhile, spreads, counts, allowance, num_valid, settings)
    pages, records = list_pages(index, is_open, max(batch.host_lens))
    centre_logits = (q @ centres.mT - normalisers).take_along_dim((records >> FILL_BITS)[:, :, None], -1)
    scores = (scan_pages(q, index, pages) + centre_logits[..., None]).amax(2)
    chosen, clusters = best_tokens(scores, index, pages, records, allowance, batch.least_weight)

    num_exact, opened = num_fixed + (chosen >= 0).sum(-1, keepdim=True), (counts * is_open).sum(-1, keepdim=True)
    add_usage(usage, num_valid, num_exact, index.used_clusters, opened, index.layouts[:, 2, None, None])

    read = torch.cat([fixed, chosen], dim=-1)
    logits = torch.cat([fixed_logits, logits_of(chosen)], dim=-1)
    values = at_least_float32(kv.gather(kv.values, read, slots))
    if not settings.proxies:
        return (logits.softmax(-1) @ values).flatten(1, 2), read

    proxy_logits, leans = model_unread(mean_logits, spreads, counts, normalisers + cutoff)
    logits = torch.cat([logits, (proxy_logits + log_counts).clamp(min=_NO_LOGIT)], dim=-1)
    max_logit = logits.amax(-1, keepdim=True)
    weights = (logits - max_logit).exp()
    in_proxy = (proxy_logits.take_along_dim(clusters.clamp(min=0)[:, :, None], -1) - max_logit).exp()
    weights[..., fixed.shape[-1] : read.shape[-1]] -= in_proxy.where(clusters[:, :, None] >= 0, 0)
    directions = q @ at_least_float32(index.covariances).mT * index.covariance_scales
    out = weights @ torch.cat([values, mean_values], dim=2)
    out += (weights[..., read.shape[-1] :] * leans).sum(-1, keepdim=True) * directions
    return (out / weights.sum(-1, keepdim=True)).flatten(1, 2), read
