"""Comparing a mask of pairs with a product of two masks, with no temporary of its size. Bound by memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.jit import cdiv, with_fast_launch

_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(256)


@with_fast_launch
@triton.jit(do_not_specialize=["length", "batch_stride", "row_stride"])
def _product_kernel(pairs, query_mask, key_mask, differs, length, batch_stride, row_stride, column_stride):
    row, batch = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None], tl.program_id(1).to(tl.int64)
    row = tl.minimum(row, length - 1).to(tl.int64)
    pairs += batch * batch_stride + row * row_stride
    is_query, found = tl.load(query_mask + batch * length + row), tl.zeros([_ROWS, _COLUMNS], tl.uint8)
    for start in range(0, length, _COLUMNS):
        column = tl.minimum(start + tl.arange(0, _COLUMNS)[None, :], length - 1).to(tl.int64)
        found |= tl.load(pairs + column * column_stride) ^ (is_query & tl.load(key_mask + batch * length + column))
    tl.store(differs, 1, tl.max(found) != 0)


def is_product(pairs: Tensor, query_mask: Tensor, key_mask: Tensor) -> Tensor:
    """A bool scalar. `pairs` is bool (batch, length, length), and the others (batch, length)."""
    if pairs.stride(1) < pairs.stride(2):  # So that neighbouring threads read neighbouring bytes.
        pairs, query_mask, key_mask = pairs.mT, key_mask, query_mask
    masks = (x.view(torch.uint8) for x in (pairs, query_mask.contiguous(), key_mask.contiguous()))
    differs, (batch_size, length, _) = pairs.new_zeros((), dtype=torch.int32), pairs.shape
    with torch.cuda.device_of(pairs):
        _product_kernel[cdiv(length, _ROWS.value), batch_size](*masks, differs, length, *pairs.stride())
    return differs == 0
