"""What steps have read.

Each step adds five terms to a tensor (batch, heads, 5) on the device, each divided by the sequence's real rows: the
exact rows, the clusters, the members of the clusters that got a quota, the rows scanned, and 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from openattn_plugin.ops.settings import Settings
from openattn_plugin.ops.state import lasting


class Heads(NamedTuple):
    group: int  # Query heads for each KV head.
    size: int
    element_bytes: int


def new_usage(q: Tensor) -> Tensor:
    with lasting(q.device):  # Apple's GPUs have no float64.
        return q.new_zeros(*q.shape[:2], 5, dtype=torch.float32 if q.is_mps else torch.float64)


def mean_shares(usage: Tensor, calls: int, heads: Heads, settings: Settings) -> tuple[float, float]:
    """Rows read, as the paper counts them, and bytes touched, each as a share of what dense attention reads.

    The bytes are those that the kernels move. A row that two query heads choose counts twice.
    """
    exact, clusters, opened, scanned, per_row = (usage.mean((0, 1)) / calls).tolist()
    cluster_rank, code_rank = min(settings.cluster_rank, heads.size), min(settings.code_rank, heads.size)
    row_bytes = 2 * heads.size * heads.element_bytes
    touched = (
        scanned * (code_rank / heads.group + 2)  # A code, and the score that is written.
        + opened * (4 + 2)  # A position and a score.
        + exact * (row_bytes + 16)  # With its position, its owner and its logit, twice.
        + clusters * 4 * ((2 + settings.proxies) * heads.size + cluster_rank + 8)  # Sums, centroid, counts and quota.
        + per_row * 4 * heads.size * (cluster_rank + code_rank / heads.group)  # The projection and the basis.
    )
    return exact + 1.5 * clusters, touched * heads.group / row_bytes
