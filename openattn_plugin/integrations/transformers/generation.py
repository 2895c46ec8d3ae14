"""Stock `generate()` with our cache. It would make its own before the first forward step, so it has to be wrapped."""

import math
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from openattn_plugin.attention.cuda_graphs import borrowed_recorder
from openattn_plugin.attention.metadata import Request
from openattn_plugin.attention.replay import Replayer
from openattn_plugin.integrations.transformers.adapter import CACHE_KEYWORDS, Adapter, given_cache
from openattn_plugin.integrations.transformers.answers import ANSWERS, Answer
from openattn_plugin.integrations.transformers.cache import OpenAttentionCache
from openattn_plugin.integrations.transformers.compiled import decoder_step
from openattn_plugin.integrations.transformers.media import (
    keep_position_shifts,
    must_read_anew,
    restore_position_shifts,
)
from openattn_plugin.integrations.transformers.replay_support import unsupported_call_reason, unsupported_device_reason
from openattn_plugin.integrations.transformers.runner import ModelRunner
from openattn_plugin.kv_cache.cache import KVCache
from openattn_plugin.kv_cache.rewinding import keepable_len, rewind_by_length, rewind_to
from sparseattn_core.errors import InputError

_OUR_KINDS = None, "hybrid"  # Gemma's checkpoints name the second, which transformers takes for its default.
# Threads that ask about one index take turns. The lock isn't the cache's own, so that the cache can be copied.
_TURNS: weakref.WeakKeyDictionary[OpenAttentionCache, Any] = weakref.WeakKeyDictionary()


def generate_with_cache(
    generate: Callable[..., Any], runner: ModelRunner, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    adapter, keywords = runner.adapter, dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs

    def option(name: str) -> Any:
        configs = keywords.get("generation_config"), adapter.model.generation_config
        values = keywords.get(name), *(getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), None)

    cache = given_cache(kwargs)
    if cache is None and option("use_cache") is not False and option("cache_implementation") in _OUR_KINDS:
        cache = OpenAttentionCache()
    if not isinstance(cache, OpenAttentionCache):
        return generate(*args, **kwargs)

    kwargs = {name: value for name, value in kwargs.items() if name not in CACHE_KEYWORDS}
    if option("use_cache") is False:  # As many fine-tunes are saved. Each step would append the whole input again.
        kwargs["use_cache"] = True
    if option("cache_implementation") is not None:  # The cache that is given overrides the kind in a config.
        kwargs["cache_implementation"] = None
    with _TURNS.setdefault(cache, threading.RLock()), ExitStack() as cleanup:
        if _must_start_again(cache, adapter, keywords, option):
            cache.reset()
        runner.adopt(cache)
        input_len = _rewind(cache.kv, keywords, option)
        if not _has_rope_for_input(cache.kv, adapter, keywords):
            cache = OpenAttentionCache()
        restore_position_shifts(cache, adapter)
        if option("prefill_chunk_size") and cache.kv.length and adapter.cache_keyword != "cache":
            # Older releases cut the cached tokens into chunks too.
            kwargs["prefill_chunk_size"] = None if adapter.is_wrapped else input_len

        answer = Answer(
            Request(input_len, input_len + (option("max_new_tokens") or math.inf)), None, "it was asked for"
        )
        if runner.compiles:
            answer.eager_reason = unsupported_device_reason(adapter) or unsupported_call_reason(adapter, option)
        if answer.eager_reason is None:
            recorder = cleanup.enter_context(borrowed_recorder(adapter.decoder.device))
            answer.replayer = Replayer(partial(decoder_step, adapter), recorder)
            cleanup.callback(answer.replayer.drop_graph)
        try:  # Not `finally`, whose own line an interrupt could skip.
            ANSWERS[cache] = answer
            output = generate(*args, **kwargs, **{adapter.cache_keyword: cache})
            del ANSWERS[cache]
            keep_position_shifts(cache, adapter)
        except BaseException:
            ANSWERS.pop(cache, None)
            raise
        return output


def _token_ids(keywords: dict[str, Any]) -> Any:
    return keywords.get("input_ids") if keywords.get("inputs") is None else keywords["inputs"]


def _inferred_mask(token_ids: Tensor, option: Callable[[str], Any]) -> Tensor:
    """Given no mask, `generate()` hides the padding token, unless that also ends a text."""
    padding, ends = option("pad_token_id"), option("eos_token_id")
    if padding is None or (ends is not None and int(padding) in torch.as_tensor(ends).flatten().tolist()):
        return torch.ones_like(token_ids)
    return token_ids != int(padding)


def _must_start_again(
    cache: OpenAttentionCache, adapter: Adapter, keywords: dict[str, Any], option: Callable[[str], Any]
) -> bool:
    """Whether rewinding would be wrong: a recurrent state can't be rewound, and ids tell no two images apart."""
    cache.kv.recover()
    token_ids, mask, history = _token_ids(keywords), keywords.get("attention_mask"), cache.kv.state.history
    if not history.length or cache.kv.state.document or not (cache.recurrent or adapter.is_wrapped):
        return False
    if token_ids is None or (mask is not None and mask.shape[1] > token_ids.shape[1]):
        return False  # The input leaves the cached tokens out.
    shared = history.shared_prefixes(token_ids[:, :-1], _inferred_mask(token_ids, option) if mask is None else mask)
    copies = max(option("num_beams") or 1, option("num_return_sequences") or 1)
    goes_on = copies == 1 and len(shared) == shared.shape[1] and bool((shared.diagonal() == history.length).all())
    can_keep = not cache.recurrent or (goes_on and cache.recurrent_len == history.length)
    kept_len = keepable_len(cache.kv, int(shared.amax(1).min())) if can_keep else 0
    return must_read_anew(cache, adapter, token_ids, kept_len, keywords) or not kept_len


def _rewind(cache: KVCache, keywords: dict[str, Any], option: Callable[[str], Any]) -> int:
    """Make the cache a prefix of the input, and give the input's whole length."""
    token_ids, embeddings, mask = _token_ids(keywords), keywords.get("inputs_embeds"), keywords.get("attention_mask")
    if token_ids is None or embeddings is not None:
        if cache.state.document:
            raise InputError("An index is matched to its input by token ids. Give input_ids, and no inputs_embeds.")
        return 0 if embeddings is None else embeddings.shape[1]
    length = token_ids.shape[1] if mask is None else mask.shape[1]
    if cache.length:
        copies = max(option("num_beams") or 1, option("num_return_sequences") or 1)
        if length > token_ids.shape[1]:  # With a longer mask, transformers takes the ids for the new tokens alone.
            rewind_by_length(cache, length - token_ids.shape[1], len(token_ids) * copies)
        else:
            rewind_to(cache, token_ids, _inferred_mask(token_ids, option) if mask is None else mask, copies)
    return length


def _has_rope_for_input(cache: KVCache, adapter: Adapter, keywords: dict[str, Any]) -> bool:
    """False if the input's length calls for other frequencies than an index's keys have, so it must be read anew."""
    origin = cache.state.origin
    if not (adapter.rope.depends_on_length and cache.state.document and origin and origin.rope):
        return True
    adapter.rope.reset()
    token_ids, mask = _token_ids(keywords), keywords.get("attention_mask")
    if origin.rope.is_close(adapter.rope.at(token_ids.shape[1] if mask is None else int(mask.sum(-1).max()))):
        return True
    if mask is not None and mask.shape != token_ids.shape:
        raise InputError(
            "At this input's length the model's RoPE has other frequencies than the index was made with, so the "
            "document must be read again. Give its token ids before the question's."
        )
    return False
