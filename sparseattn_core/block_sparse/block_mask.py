"""A mask as the operators take it."""

from functools import cached_property

import torch
from torch import Tensor

from sparseattn_core.block_sparse.bits import unpack_bits

_FIXED_COST = 1 / 24  # What a row costs with nothing kept, as a share of a dense one: mostly its pooled groups.
_HASTE = 2  # A row starts at least so many times its own duration before the end.


class BlockMask:
    """`bits` is uint8 (1 or batch, heads, blocks, bytes).

    `counts` has each row's number of kept blocks, if that is known. `references` (int32) has for each row a block whose
    logits are among its largest. Without it the diagonal is taken for that, and a bad guess costs only time.
    """

    def __init__(self, bits: Tensor, counts: Tensor | None = None, references: Tensor | None = None) -> None:
        self.bits, self._counts, self.references = bits.contiguous(), counts, references

    def unpacked(self) -> Tensor:
        return unpack_bits(self.bits, self.bits.shape[2])

    @cached_property
    def schedule(self) -> Tensor:
        """int32: the flat indices of the rows, in the order in which the kernel starts them.

        Head by head keeps a head's keys in the L2 cache, but a long row that starts late leaves the GPU idle while it
        ends. So a row goes earlier than its head only if it must, and near the end the longest rows come first.
        """
        counts = self.unpacked().sum(-1) if self._counts is None else self._counts
        lengths = counts.flatten() + _FIXED_COST * self.bits.shape[2]
        at_once = 2 * torch.cuda.get_device_properties(lengths.device).multi_processor_count if lengths.is_cuda else 1
        ends = lengths.cumsum(0) / at_once
        return torch.minimum(ends, ends[-1] - _HASTE * lengths).argsort(stable=True).int()
