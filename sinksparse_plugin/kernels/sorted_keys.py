"""One sample's regrouped keys and values, as the kernels and the PyTorch path of run-time selection take them."""

from typing import NamedTuple

from torch import Tensor


class SortedKeys(NamedTuple):
    k: Tensor  # (heads, positions, head dim)
    v: Tensor
    order: Tensor  # int32 (positions,), of any one head: -1 where there is no key.
    pooled_k: Tensor  # (heads, groups, head dim)
    pooled_v: Tensor
    log2_counts: Tensor  # (groups,)
    value_variances: Tensor  # (heads, groups)
    masked: int  # So many first positions lie in blocks. Any others are exact tokens.
    block_size: int
    has_padding: bool  # Whether a position in a block may have no key.
