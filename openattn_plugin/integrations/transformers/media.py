"""Reusing a cache that has images, video or audio. Their tokens' ids are placeholders, which tell no two apart."""

from typing import Any

import torch
from torch import Tensor

from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.integrations.transformers.cache import OpenAttentionCache
from sparseattn_core.errors import InputError

_PLACEHOLDERS = [f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index")]
_INPUTS = "pixel_values", "input_features", "image_embeds", "mm_encoder_outputs"


def _is_media(token_ids: Tensor, adapter: Adapter) -> Tensor:
    known = [x for name in _PLACEHOLDERS if isinstance(x := getattr(adapter.model.config, name, None), int)]
    return torch.isin(token_ids, token_ids.new_tensor(known))


def must_read_anew(
    cache: OpenAttentionCache, adapter: Adapter, token_ids: Tensor, kept_len: int, keywords: dict[str, Any]
) -> bool:
    """Whether the cache's media may not be the input's. Only the first `kept_len` cached tokens would be kept."""
    held = _is_media(cache.kv.state.history.token_ids, adapter)
    if not held.any():
        return False
    keeps, drops, reads = (
        held[:, :kept_len].any(),
        held[:, kept_len:].any(),
        _is_media(token_ids[:, kept_len:], adapter),
    )
    if any(name.startswith(_INPUTS) and value is not None for name, value in keywords.items()):
        return bool(drops or not reads.any())  # Otherwise they are for the new tokens alone, as with a stock cache.
    if reads.any() or (keeps and drops):
        raise InputError("The input differs from the cache before an image ends. Give all of its images again.")
    return False


def restore_position_shifts(cache: OpenAttentionCache, adapter: Adapter) -> None:
    """Qwen-VL keeps on the model how far its last call's images moved the positions, and adds that to any cache's."""
    if hasattr(holder := adapter.model.base_model, "rope_deltas"):
        has_media = cache.kv.length and _is_media(cache.kv.state.history.token_ids, adapter).any()
        if not has_media or cache.position_shifts is not None:
            holder.rope_deltas = cache.position_shifts if has_media else None


def keep_position_shifts(cache: OpenAttentionCache, adapter: Adapter) -> None:
    cache.position_shifts = getattr(adapter.model.base_model, "rope_deltas", None)
