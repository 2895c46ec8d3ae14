"""Stock `generate()` with our cache. It makes its own before any forward hook runs, so it has to be wrapped."""

import functools
from collections.abc import Callable
from typing import Any

from openattn_plugin.adapter import CACHE_KEYWORDS
from openattn_plugin.cache import OpenAttentionCache
from openattn_plugin.steps import Stepper


def wrap_generate(generate: Callable[..., Any], current_stepper: Callable[[], Stepper | None]) -> Callable[..., Any]:
    @functools.wraps(generate)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (stepper := current_stepper()) is None:
            return generate(*args, **kwargs)
        kwargs = _with_cache(stepper, args, kwargs)
        try:
            return generate(*args, **kwargs)
        finally:
            if isinstance(cache := kwargs.get(stepper.adapter.cache_keyword), OpenAttentionCache):
                cache.input_tokens = None

    return wrapper


def _with_cache(stepper: Stepper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    keywords = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs

    def option(name: str) -> Any:
        configs = keywords.get("generation_config"), stepper.adapter.model.generation_config
        values = keywords.get(name), *(getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), None)

    cache = next((kwargs[name] for name in CACHE_KEYWORDS if kwargs.get(name) is not None), None)
    if cache is None and option("use_cache") is not False and option("cache_implementation") is None:
        cache = OpenAttentionCache()
    if not isinstance(cache, OpenAttentionCache):
        return kwargs

    stepper.adopt(cache)
    token_ids = keywords.get("input_ids") if keywords.get("inputs") is None else keywords["inputs"]
    mask = keywords.get("attention_mask")
    others = {name: value for name, value in kwargs.items() if name not in CACHE_KEYWORDS}
    # With a longer mask, transformers takes the ids for the new tokens alone.
    if cache.get_seq_length() and token_ids is not None and (mask is None or mask.shape == token_ids.shape):
        cache.rewind_to(token_ids, mask, copies=max(option("num_beams") or 1, option("num_return_sequences") or 1))
        cache.input_tokens = token_ids.shape[1] if keywords.get("inputs_embeds") is None else None
        if (option("prefill_chunk_size") or 0) >= token_ids.shape[1] - cache.get_seq_length():
            others["prefill_chunk_size"] = token_ids.shape[1]  # One chunk, whether or not it has the cached tokens.
    return {**others, stepper.adapter.cache_keyword: cache}
