"""One layer's decode step, on either back end."""

import torch
from torch import Tensor

from openattn_plugin.ops.attention_torch import attend_torch
from openattn_plugin.ops.cluster_index import ClusterIndex, join_torch
from openattn_plugin.ops.codebook import Codebook
from openattn_plugin.ops.selection_torch import select_torch
from openattn_plugin.ops.state import lasting, wide
from openattn_plugin.ops.storage import Storage
from sparseattn_core.backends import Backend


def join(storage: Storage, is_real: Tensor, codebook: Codebook, index: ClusterIndex, backend: Backend) -> None:
    """The rows that have aged since the last call join their clusters. The index must have the spare slots."""
    for lag in reversed(range(storage.length - index.length)):
        if backend == "triton":
            from openattn_plugin.kernels.join import join_triton

            join_triton(storage, is_real, codebook, index, lag)
        else:
            with lasting(is_real.device):
                join_torch(storage, is_real, codebook, index, lag)
        index.spare_slots -= 1
    index.length = storage.length


def attend(
    q: Tensor,
    scale: float,
    storage: Storage,
    is_real: Tensor,
    codebook: Codebook,
    index: ClusterIndex,
    usage: Tensor,
    proxies: bool,
    backend: Backend,
) -> Tensor:
    """Sparse attention for the last row's queries (batch, heads, head size). It adds to `usage`: see ops/usage.py."""
    if backend == "triton":
        from openattn_plugin.kernels.step import step_triton

        with torch.cuda.device_of(q):
            return step_triton(q.contiguous(), scale, storage, is_real, codebook, index, usage, proxies)[0]
    with lasting(q.device):
        scaled = wide(q) * scale
        selection = select_torch(scaled, storage, is_real, codebook, index, usage)
        return attend_torch(scaled, storage, index, selection, proxies).to(q.dtype)
