"""One step of the two-level search in PyTorch."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from openattn_plugin.kernels.constants import FILL_BITS, PAGE_ROWS
from openattn_plugin.ops.gathering import gather_rows
from openattn_plugin.ops.index import Rows
from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import wide
from openattn_plugin.ops.two_level.pages import page_records
from openattn_plugin.ops.two_level.selection import best_rows, open_clusters, scan_pages
from openattn_plugin.ops.usage import add_usage

if TYPE_CHECKING:
    from openattn_plugin.ops.two_level.index import PagedIndex

_NO_LOGIT = -1e30  # Finite, so that a sequence that is all padding so far gets zeros.


def attend_torch(
    q: Tensor, rows: Rows, index: "PagedIndex", usage: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The output, and the rows read (batch, KV heads, slots) with -1 in gaps. `q` includes the softmax's scale.

    Every unread row has the mean logit of its whole cluster, and its own value. That is the cluster's count of mean
    values, less the rows that are read, so an exact row is weighed by its own weight less its cluster's.
    """
    storage, counts = rows.storage, index.counts
    q = q.unflatten(1, (counts.shape[1], -1))
    centres, means, deviations, mean_values = wide(index.summaries).unbind(2)

    def logits_of(positions: Tensor) -> Tensor:
        return (q @ gather_rows(storage.keys, positions).mT).where(positions[:, :, None] >= 0, _NO_LOGIT)

    edges = index.edge_rows(rows).expand(-1, counts.shape[1], -1)
    edge_logits, mean_logits = logits_of(edges), q @ means.mT
    cluster_logits = (mean_logits + counts.to(q.dtype).log()[:, :, None]).clamp(min=_NO_LOGIT)
    normalisers = torch.cat([edge_logits, cluster_logits], dim=-1).logsumexp(-1, keepdim=True)

    fixed = (edges >= 0).sum(-1, keepdim=True)
    real_rows = fixed + counts.sum(-1, keepdim=True)
    allowance = index.exact_allowance(real_rows, fixed, index.used_clusters)
    spreads = (q.square() @ deviations.square().mT).sqrt()
    is_open = open_clusters(mean_logits - normalisers, spreads, counts, allowance, real_rows, settings)
    records, _ = page_records(counts, storage.length // PAGE_ROWS + counts.shape[-1])
    records *= is_open.gather(-1, records >> FILL_BITS)
    bases = (q @ centres.mT - normalisers).take_along_dim((records >> FILL_BITS)[:, :, None], -1)
    scores = (scan_pages(q, rows.codebook.weights, index, records.shape[-1]) + bases[..., None]).amax(2)
    chosen, owners = best_rows(scores, index, records, allowance)

    exact, opened = fixed + (chosen >= 0).sum(-1, keepdim=True), (counts * is_open).sum(-1, keepdim=True)
    add_usage(usage, real_rows, exact, index.used_clusters, opened, index.layouts[:, 2, None, None])

    read = torch.cat([edges, chosen], dim=-1)
    logits, values = torch.cat([edge_logits, logits_of(chosen)], dim=-1), gather_rows(storage.values, read)
    if settings.proxies:
        logits, values = torch.cat([logits, cluster_logits], dim=-1), torch.cat([values, mean_values], dim=2)
    peak = logits.amax(-1, keepdim=True)
    weights = (logits - peak).exp()
    if settings.proxies:
        own = mean_logits.take_along_dim(owners.clamp(min=0)[:, :, None], -1)
        weights[..., edges.shape[-1] : read.shape[-1]] -= (own - peak).exp().where(owners[:, :, None] >= 0, 0)
    return (weights @ values / weights.sum(-1, keepdim=True)).flatten(1, 2), read
