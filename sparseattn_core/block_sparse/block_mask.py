"""A mask as the operators take it."""

from functools import cached_property

import torch
from torch import Tensor

from sparseattn_core.block_sparse.bits import unpack_bits

_FIXED_COST = 1 / 24  # What a row costs with nothing kept, as a share of a dense one: mostly its pooled groups.
_HASTE = 2  # A row starts at least so many times its own duration before the end.


class BlockMask:
    """`bits` is uint8 (1 or batch, heads, blocks, bytes)."""

    def __init__(self, bits: Tensor) -> None:
        self.bits = bits.contiguous()

    def unpacked(self) -> Tensor:
        return unpack_bits(self.bits, self.bits.shape[2])

    @cached_property
    def schedule(self) -> Tensor:
        """int32: the flat indices of the rows, in the order in which the kernel starts them.

        Head by head keeps a head's keys in the L2 cache, but a long row that starts late leaves the GPU idle while it
        ends. So a row goes earlier than its head only if it must, and near the end the longest rows come first.
        """
        lengths = self.unpacked().sum(-1).flatten() + _FIXED_COST * self.bits.shape[2]
        at_once = 2 * torch.cuda.get_device_properties(lengths.device).multi_processor_count if lengths.is_cuda else 1
        ends = lengths.cumsum(0) / at_once
        return torch.minimum(ends, ends[-1] - _HASTE * lengths).argsort(stable=True).int()
