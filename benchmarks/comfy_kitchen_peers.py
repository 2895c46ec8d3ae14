"""Sol-Attn and Spark-Attn from the comfy-kitchen package, called as `sparse_attention` is."""

import comfy_kitchen
import torch.nn.functional as F
from torch import Tensor

PEERS = {"Sol-Attn": {}, "Sol-Attn, 256 exact tokens": {"token_aug": 256}, "Spark-Attn": {"key_order_from": 0}}


def peer_attention(q: Tensor, k: Tensor, v: Tensor, **options: float) -> Tensor:
    """The peers take (batch, tokens, heads, 128)."""
    head_dim = q.shape[3]
    q, k, v = (
        (x if head_dim == 128 else F.pad(x, (0, 128 - head_dim))).transpose(1, 2).contiguous() for x in (q, k, v)
    )
    return comfy_kitchen.sol_attn(q, k, v, scale=head_dim**-0.5, **options)[..., :head_dim].transpose(1, 2)
