"""Telling an attention mask that only hides padding from one that can't be honoured."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparseattn_core.backends import can_compile

_HIDING_BIAS = -9984  # diffusers hides a key by adding -10,000, which is this in bfloat16.


class Padding(NamedTuple):
    key_mask: Tensor | None = None  # bool (batch, keys)
    query_mask: Tensor | None = None  # bool (batch, queries)
    # Whether the attention mask does no more than these two say. Unless it is a bool mask of the keys alone, the answer
    # lies in its values, and asking waits until the device has checked them.
    is_whole_mask: Callable[[], bool] = lambda: True

    def without_hidden_queries(self, out: Tensor) -> Tensor:
        """For `out` (batch, queries, heads, head dim). As in dense attention, a query that sees no key gets zeros."""
        return out if self.query_mask is None else out.where(self.query_mask[:, :, None, None], 0)


def padding_of(mask: Tensor | None, batch_size: int, num_keys: int) -> Padding:
    """The whole keys and queries that a mask of `scaled_dot_product_attention` hides."""
    if mask is None:
        return Padding()
    mask, checks = mask[(None,) * (4 - mask.ndim)], []
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    if mask.requires_grad or mask.shape[2] not in (1, num_keys):
        return Padding(is_whole_mask=lambda: False)
    if mask.dtype != torch.bool:
        checks.append(((mask == 0) | (mask <= _HIDING_BIAS)).all())
        mask = mask == 0
    if mask.shape[1] > 1:
        checks.append((mask == mask[:, :1]).all())
    pairs = mask[:, 0].expand(-1, -1, num_keys)
    key_mask, query_mask = pairs[:, 0], None
    if pairs.shape[1] > 1:  # HunyuanVideo 1.5 gives its padding as the product of a mask of the tokens with itself.
        key_mask = pairs.diagonal(dim1=1, dim2=2).contiguous()
        query_mask = pairs.take_along_dim(key_mask.byte().argmax(1)[:, None, None], 2)[..., 0]
        checks.append(_is_product(pairs, query_mask, key_mask))
    padding = Padding(key_mask.expand(batch_size, -1), query_mask)
    return padding._replace(is_whole_mask=_fetched(torch.stack(checks).all())) if checks else padding


def _is_product(pairs: Tensor, query_mask: Tensor, key_mask: Tensor) -> Tensor:
    if can_compile(pairs.device):
        from sinksparse_plugin.kernels.padding import is_product

        return is_product(pairs, query_mask, key_mask)
    return (pairs == query_mask[:, :, None] & key_mask[:, None]).all()


def _fetched(flag: Tensor) -> Callable[[], bool]:
    """Reading it waits for the work that is queued now, and not for any that is queued later."""
    if not flag.is_cuda:
        return flag.__bool__
    on_host, event = flag.to("cpu", non_blocking=True), torch.cuda.current_stream(flag.device).record_event()

    def read() -> bool:
        event.synchronize()
        return bool(on_host)

    return read
