"""What stands for the tokens that a step doesn't read. docs/methods.md derives it.

A cluster's logits are taken to be normal, and its unread tokens to be those below a *cutoff*. The heavier of those
count for more, which has two effects. Their mean weight differs from that of the mean logit. And their weighted mean
value leans away from the plain one, in the direction in which values vary with the logit.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.cluster_index.kmeans import sample_of
from openattn_plugin.kernels.constants import (
    DROP_FIT,
    LEAST_DISTANCE,
    LEAST_SPREAD,
    MOST_BOOST,
    SHARE_FIT,
    VARIANCE_FIT,
)
from openattn_plugin.kernels.kv_view import KVView
from sparseattn_core.precision import at_least_float32

_SAMPLE_TOKENS = 4096


def fit_covariance(kv: KVView, slot: int, positions: Tensor, labels: Tensor, summaries: Tensor) -> Tensor:
    """Of values with keys within their clusters, for the tokens at `positions`: (KV heads, head dim, head dim).

    `labels` and `summaries` are the slot's.
    """
    positions = sample_of(positions, _SAMPLE_TOKENS)
    means = summaries[:, 1::2].take_along_dim(labels[:, None, positions, None].long(), 2)
    k, v = (at_least_float32(kv.read(x, slot, positions)) - means[:, n] for n, x in enumerate((kv.keys, kv.values)))
    return v.mT @ k / max(len(positions), 1)


def model_unread(mean_logits: Tensor, spreads: Tensor, counts: Tensor, cutoffs: Tensor) -> tuple[Tensor, Tensor]:
    """Each cluster's proxy logit, and its lean: the multiple of covariance @ query that its values move by.

    Only its unread tokens move, so the lean is multiplied by their expected share.
    Logits and spreads are (batch, KV heads, group, clusters), and so are both results.
    """
    distances = (cutoffs - mean_logits) / (spreads + LEAST_SPREAD)
    unread, distances = torch.sigmoid(SHARE_FIT * distances), distances.clamp(min=LEAST_DISTANCE)
    variances, counts = spreads.square(), counts[:, :, None]
    tilts = variances * torch.sigmoid(VARIANCE_FIT[0] * (distances - spreads / 2 - VARIANCE_FIT[1]))
    drops = spreads * F.softplus(DROP_FIT[1] - distances, beta=DROP_FIT[0])
    mean_variance = (counts * variances).sum(-1, keepdim=True) / counts.sum(-1, keepdim=True).clamp(min=1)
    leans = tilts * unread / (mean_variance + LEAST_SPREAD**2)
    return mean_logits + (tilts / 2 - drops).clamp(max=MOST_BOOST), leans
