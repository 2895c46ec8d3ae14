"""Stock `generate()` with our cache. It makes its own before any forward hook runs, so it has to be wrapped."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from openattn_plugin.adapter import CACHE_KEYWORDS
from openattn_plugin.cache import OpenAttentionCache
from openattn_plugin.replay.graphs import borrowed_recorder
from openattn_plugin.replay.obstacles import call_obstacle, device_obstacle
from openattn_plugin.replay.replayer import Replayer
from openattn_plugin.steps import Stepper
from sparseattn_core.errors import InputError

# Threads that ask about one index take turns. The lock isn't the cache's own, so that the cache can be copied.
_TURNS: weakref.WeakKeyDictionary[OpenAttentionCache, Any] = weakref.WeakKeyDictionary()


def generate_with_cache(generate: Callable[..., Any], stepper: Stepper, *args: Any, **kwargs: Any) -> Any:
    keywords = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs

    def option(name: str) -> Any:
        configs = keywords.get("generation_config"), stepper.adapter.model.generation_config
        values = keywords.get(name), *(getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), None)

    cache = next((kwargs[name] for name in CACHE_KEYWORDS if kwargs.get(name) is not None), None)
    if cache is None and option("use_cache") is not False and option("cache_implementation") is None:
        cache = OpenAttentionCache()
    if not isinstance(cache, OpenAttentionCache):
        return generate(*args, **kwargs)

    copies = max(option("num_beams") or 1, option("num_return_sequences") or 1)
    kwargs = {name: value for name, value in kwargs.items() if name not in CACHE_KEYWORDS}
    kwargs[stepper.adapter.cache_keyword] = cache
    if option("use_cache") is False:  # As many fine-tunes are saved. Each step would append the whole input again.
        kwargs["use_cache"] = True
    if option("cache_implementation") is not None:  # Likewise. A cache that is given comes first.
        kwargs["cache_implementation"] = None
    with _TURNS.setdefault(cache, threading.RLock()):
        stepper.adopt(cache)
        cache.require_same_adapters(stepper.adapter)
        input_tokens = _rewind(cache, keywords, copies)
        if option("prefill_chunk_size") and cache.get_seq_length() and stepper.adapter.cache_keyword != "cache":
            kwargs["prefill_chunk_size"] = input_tokens  # Older releases cut the cached tokens into chunks too.
        with _answering(stepper, cache, input_tokens, option):
            return generate(*args, **kwargs)


@contextmanager
def _answering(
    stepper: Stepper, cache: OpenAttentionCache, input_tokens: int, option: Callable[[str], Any]
) -> Iterator[None]:
    adapter = stepper.adapter
    obstacle = (device_obstacle(adapter) or call_obstacle(adapter, option)) if stepper.compiles else "it was asked for"
    with ExitStack() as undo:
        if obstacle:
            stepper.answers[id(cache)] = obstacle
        else:
            recorder = undo.enter_context(borrowed_recorder(adapter.decoder.device))
            stepper.answers[id(cache)] = replayer = Replayer(adapter.decoder, cache, stepper.tally, recorder)
            undo.callback(replayer.drop_graph)
        undo.callback(stepper.answers.pop, id(cache), None)
        undo.callback(setattr, cache, "input_tokens", 0)
        cache.input_tokens, cache.most_tokens = input_tokens, input_tokens + (option("max_new_tokens") or math.inf)
        yield


def _rewind(cache: OpenAttentionCache, keywords: dict[str, Any], copies: int) -> int:
    """Make the cache a prefix of the input, and give the input's whole length."""
    token_ids = keywords.get("input_ids") if keywords.get("inputs") is None else keywords["inputs"]
    embeddings, mask = keywords.get("inputs_embeds"), keywords.get("attention_mask")
    if token_ids is None or embeddings is not None:
        if cache.document_tokens:
            raise InputError("An index is matched to its input by token ids. Give input_ids, and no inputs_embeds.")
        return 0 if embeddings is None else embeddings.shape[1]
    length = token_ids.shape[1] if mask is None else mask.shape[1]
    if cache.get_seq_length():
        if length > token_ids.shape[1]:  # With a longer mask, transformers takes the ids for the new tokens alone.
            cache.rewind_by_length(length - token_ids.shape[1], len(token_ids) * copies)
        else:
            cache.rewind_to(token_ids, mask, copies)
    return length
