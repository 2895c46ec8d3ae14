"""Sorting each head's tokens so that like ones share a block, and the most alike a group.

An *order* is int32 (heads, positions): the token at each position, or -1 where there is none.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sinksparse_plugin.kernels.constants import GROUPS_IN_BLOCK, SAMPLE_TOKENS, SQUARINGS
from sinksparse_plugin.selection.features import sample_positions, token_features
from sparseattn_core.backends import Backend
from sparseattn_core.block_sparse.blocks import count_blocks, split_blocks

_BLOCKS_IN_RUN, _MAX_ANCHORS = 4, 256


def regroup(
    q: Tensor, k: Tensor, valid_mask: Tensor | None, block_size: int, backend: Backend
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The orders of one sample's queries and of its keys, and the queries' features with their units.

    `valid_mask` is (2, the longer length), and tokens that aren't valid are left out.

    Halving the whole sequence again and again would need a sort of it at each level. So only a sample is sorted that
    way, and its leaves' means are the *anchors*. Tokens are sorted by their nearest anchor, and the halving then goes
    on within runs of a few blocks.
    """
    num_heads, length = len(q), max(q.shape[1], k.shape[1])
    samples = sample_positions(SAMPLE_TOKENS, length, valid_mask, q.device)
    features, units = token_features(q, k, samples, backend)
    features = features.flatten(0, 1)  # From here on, the keys are only more heads.

    num_anchors = min(1 << (count_blocks(length, block_size) - 1).bit_length(), _MAX_ANCHORS)
    sample = samples[:, None].expand(-1, num_heads, -1).int().flatten(0, 1)
    sample = halve(features, sample, SAMPLE_TOKENS, SAMPLE_TOKENS // num_anchors, backend)
    leaves = features.gather(1, sample.long()[..., None].expand(-1, -1, features.shape[2]))
    labels = nearest_anchors(features, leaves.unflatten(1, (num_anchors, -1)).mean(2), backend)
    if valid_mask is None:
        order = labels.argsort(stable=True).int()
    else:
        labels, order = labels.where(valid_mask.repeat_interleave(num_heads, 0), num_anchors).sort(stable=True)
        order = order.int().where(labels < num_anchors, -1)
    order = halve(features, order, _BLOCKS_IN_RUN * block_size, block_size // GROUPS_IN_BLOCK, backend)
    return order[:num_heads], order[num_heads:], features[:num_heads], units[0]


def take(x: Tensor, order: Tensor) -> Tensor:
    """`x` (heads, tokens, width) in this order, with zeros where it has no token."""
    return x[torch.arange(len(x), device=x.device)[:, None], order].masked_fill_(order[..., None] < 0, 0)


def nearest_anchors(features: Tensor, anchors: Tensor, backend: Backend) -> Tensor:
    if backend == "triton":
        from sinksparse_plugin.kernels.regrouping import nearest_anchors_triton

        return nearest_anchors_triton(features, anchors)
    pairs = zip(features.float(), anchors.float(), strict=True)
    return torch.stack([(x @ a.T - a.square().sum(-1) / 2).argmax(-1) for x, a in pairs]).short()


def halve(features: Tensor, order: Tensor, run_len: int, leaf_len: int, backend: Backend) -> Tensor:
    """Sort each run of `order` along its principal direction, then each half of it, and so on down to the leaves."""
    if backend == "triton":
        from sinksparse_plugin.kernels.regrouping import halve_triton

        return halve_triton(features, order, run_len, leaf_len)
    length, order, features = order.shape[1], F.pad(order, (0, -order.shape[1] % run_len), value=-1), features.float()
    while run_len > leaf_len:
        segments = split_blocks(order, run_len, -1)
        x, is_token = split_blocks(take(features, order), run_len, -2), (segments >= 0)[..., None]
        x = (x - x.sum(2, keepdim=True) / is_token.sum(2, keepdim=True).clamp(min=1)) * is_token
        power = x.mT @ x
        for _ in range(SQUARINGS):  # Every column of a high power of the covariance lies along the direction.
            power = power / power.diagonal(dim1=2, dim2=3).amax(-1)[..., None, None].clamp(min=1e-30)
            power = power @ power
        direction = power.take_along_dim(power.diagonal(dim1=2, dim2=3).argmax(-1)[..., None, None], 3)
        along = (x @ direction).nan_to_num().where(is_token, torch.inf)[..., 0]
        order, run_len = segments.gather(2, along.argsort(stable=True)).flatten(1), run_len // 2
    return order[:, :length]
