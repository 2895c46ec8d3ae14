"""Sorting each head's tokens so that like ones share a block, and the most alike a group.

An *order* is int32 (heads, positions): the token at each position, or -1 where there is none. Those positions are last.
"""

from typing import Any

from torch import Tensor

from sinksparse_plugin.selection.sampling import sample_positions
from sparseattn_core.block_sparse.kernels.constants import GROUPS_IN_BLOCK

_BLOCKS_IN_RUN, _TOKENS_IN_ANCHOR, _MAX_ANCHORS = 8, 8, 256
_MAX_SAMPLE = _TOKENS_IN_ANCHOR * _MAX_ANCHORS


def regroup(q: Tensor, k: Tensor, valid_mask: Tensor | None, block_size: int, steps: Any) -> tuple[Tensor, ...]:
    """The orders of one sample's queries and of its keys, and the queries' features with their units.

    `valid_mask` is (2, the longer length), and tokens that aren't valid are left out. `steps` is from `steps_for`.
    A head's unit turns a squared distance between its features into one between logits, before their scale.

    Halving the whole sequence again and again would need a sort of it at each level. So only a sample is sorted that
    way, and its leaves' means are the *anchors*. Tokens are sorted by their nearest anchor, and the halving then goes
    on within runs of a few blocks.
    """
    num_heads, length = len(q), max(q.shape[1], k.shape[1])
    samples = sample_positions(_MAX_SAMPLE, length, valid_mask, q.device)
    features, units = steps.token_features(q, k, samples)
    features = features.flatten(0, 1)  # From here on, the keys are only more heads.

    sample_len = min(max((1 << length.bit_length()) // 4, _TOKENS_IN_ANCHOR), _MAX_SAMPLE)
    sample = samples[:, :sample_len].repeat_interleave(num_heads, 0)
    sample = steps.halve(features, sample, _MAX_SAMPLE, _TOKENS_IN_ANCHOR)
    anchors = steps.pool_groups(features, sample, sample_len, _TOKENS_IN_ANCHOR)[0]
    labels = steps.nearest_anchors(features, anchors[:, : sample_len // _TOKENS_IN_ANCHOR])
    if valid_mask is None:
        order = labels.argsort(stable=True).int()
    else:
        labels, order = labels.short().where(valid_mask.repeat_interleave(num_heads, 0), _MAX_ANCHORS).sort(stable=True)
        order = order.int().where(labels < _MAX_ANCHORS, -1)
    order = steps.halve(features, order, _BLOCKS_IN_RUN * block_size, block_size // GROUPS_IN_BLOCK)
    return order[:num_heads], order[num_heads:], features[:num_heads], units[0]
