"""Making a cache a prefix of the next input, so that a question never sees the one before."""

import torch
from torch import Tensor

from openattn_plugin.kv_cache.cache import KVCache
from sparseattn_core.block_sparse.causal import BLOCK_SIZE
from sparseattn_core.errors import MismatchError


def keepable_len(cache: KVCache, length: int) -> int:
    """Of the first `length` tokens, those that no later one has influenced.

    In a sparse prefill, a row's later queries help to choose the blocks that its earlier ones see.
    """
    if length >= cache.state.sparse_len:
        return length
    counts = cache.state.history.valid_mask[:, :length].cumsum(-1)
    return int((counts <= (counts[:, -1:] - BLOCK_SIZE).clamp(min=0)).sum(-1).min())


def rewind_to(cache: KVCache, token_ids: Tensor, mask: Tensor, copies: int) -> None:
    """Keep what `token_ids` begins with, short of its last token, in `copies` slots for each of its sequences."""
    cache.undo_mask_edits()
    shared = cache.state.history.shared_prefixes(token_ids, mask)
    lengths, slots = shared.max(-1)
    length = int(lengths.min())
    if document := cache.state.document:
        fixed_len = min(document.fixed_len, cache.length)  # An interrupted answer may have left one token fewer.
        if length < fixed_len or token_ids.shape[1] < document.fixed_len:
            raise MismatchError(
                f"The input does not begin with the indexed document: they part at token {length} of "
                f"{document.history.length}. Put the whole document first, then any padding, then the question. "
                "The attention mask must hide the same tokens of it as when it was indexed."
            )
        if shared.amax(0).min() < fixed_len:
            raise MismatchError("The index holds several documents. Give a batch with a question on each of them.")
    if len(shared) == shared.shape[1]:  # Equal prompts would all have chosen the first slot.
        slots = torch.arange(len(shared), device=shared.device).where(shared.diagonal() >= length, slots)
    cache.truncate(keepable_len(cache, min(length, token_ids.shape[1] - 1)))
    cache.start_prompt(cache.state)
    cache.select(slots.repeat_interleave(copies).tolist())


def rewind_by_length(cache: KVCache, length: int, num_slots: int) -> None:
    """For an input that leaves out its first `length` tokens. A cache of equal sequences serves any batch size."""
    if (document := cache.state.document) and length < document.fixed_len:
        raise MismatchError(
            f"attention_mask covers {length} tokens before the input, and the indexed document has "
            f"{document.history.length}. Give a mask of the document and the question."
        )
    if document and length <= document.history.length:
        cache.undo_mask_edits()
        cache.restore_tail()
        copies = max(num_slots // len(document.order), 1)
        cache.select([document.sources.index(source) for source in document.order for _ in range(copies)])
    cache.truncate(length)
    cache.start_prompt(cache.state)
    if len(held := cache.state.history.token_ids) != num_slots and (held == held[:1]).all():
        cache.select([0] * num_slots)
