"""Telling an attention mask that only hides padding from one that can't be honoured."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparseattn_core.backends import can_compile

_HIDING_BIAS = -9984  # diffusers hides a key by adding -10,000, which is this in bfloat16.


class Padding(NamedTuple):
    key_mask: Tensor | None = None  # bool (batch, keys)
    query_mask: Tensor | None = None  # bool (batch, queries)

    def without_hidden_queries(self, out: Tensor) -> Tensor:
        """For `out` (batch, queries, heads, head dim). As in dense attention, a query that sees no key gets zeros."""
        return out if self.query_mask is None else out.where(self.query_mask[:, :, None, None], 0)


def padding_of(mask: Tensor | None, batch_size: int, num_keys: int) -> Padding | None:
    """What a mask of `scaled_dot_product_attention` hides, or None if it does more than hide whole keys and queries.

    Unless the mask is a bool one for the keys alone, the answer lies in its values, and so waits for the device.
    """
    if mask is None:
        return Padding()
    mask = mask[(None,) * (4 - mask.ndim)]
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    if mask.dtype != torch.bool:
        if mask.requires_grad or not ((mask == 0) | (mask <= _HIDING_BIAS)).all():
            return None
        mask = mask == 0
    if mask.shape[1] > 1 and not (mask == mask[:, :1]).all():
        return None
    pairs, query_mask = mask[:, 0].expand(-1, -1, num_keys), None
    key_mask = pairs[:, 0]
    if pairs.shape[1] > 1:
        if pairs.shape[1] != num_keys:
            return None
        # HunyuanVideo 1.5 gives its padding as the product of a mask of the tokens with itself.
        key_mask = pairs.diagonal(dim1=1, dim2=2).contiguous()
        query_mask = pairs.take_along_dim(key_mask.byte().argmax(1)[:, None, None], 2)[..., 0]
        if not _is_product(pairs, query_mask, key_mask):
            return None
    return Padding(key_mask.expand(batch_size, -1), query_mask)


def _is_product(pairs: Tensor, query_mask: Tensor, key_mask: Tensor) -> bool:
    if can_compile(pairs.device):
        from sinksparse_plugin.kernels.padding import is_product

        return is_product(pairs, query_mask, key_mask)
    return torch.equal(pairs, query_mask[:, :, None] & key_mask[:, None])
