"""The occasional dense attention that the report's `error` is measured against."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from openattn_plugin.attention.report import Stats
from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.kernels.kv_view import KVView
from sparseattn_core.dense import without_cudnn

# Each period is a prime, so that every layer has its turn, and long enough that checking costs under 1%.
EAGER_PERIOD = 211  # In sparse calls.
REPLAYED_PERIOD = 41  # In steps.
_KEPT_LAYERS = 4  # A graph copies out their queries and outputs at every step.


def layers_to_keep(layers: Sequence[int], turn: int) -> set[int]:
    """Neighbours differ in kind, as where every fourth layer has no RoPE. So these are spread, by an odd stride."""
    stride = len(layers) // _KEPT_LAYERS | 1
    return {layers[(turn + n * stride) % len(layers)] for n in range(_KEPT_LAYERS)}


@torch.no_grad()
def check(stats: Stats, q: Tensor, out: Tensor, scale: float, kv: KVView, batch: DecodeBatch) -> None:
    """Count the error of `out`, the sparse attention of `q` (batch, heads, head dim). It never waits for the device."""
    if batch.backend == "triton":
        from openattn_plugin.kernels.dense import dense_step_triton

        with torch.cuda.device_of(q):
            dense = dense_step_triton(q.contiguous(), None, scale, kv, batch.seq_lens, batch.valid_mask)
        stats.count_error(out, dense)
    else:  # One sequence, since its keys are copied.
        positions, grouped = torch.arange(batch.host_lens[0], device=q.device), q[:1].unflatten(1, (kv.shape[1], -1))
        k, v = (kv.read(stored, 0, positions)[None].to(q.dtype) for stored in (kv.keys, kv.values))
        mask = batch.valid_mask[:1, None, None, : len(positions)]
        with without_cudnn():
            dense = F.scaled_dot_product_attention(grouped, k.where(mask.mT, 0), v.where(mask.mT, 0), mask, scale=scale)
        stats.count_error(out[:1], dense.flatten(1, 2))
