"""One forward step of a transformers decoder: describe it to the planner, run it on one back end, and commit it."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPast

from openattn_plugin.attention.metadata import StepInput, StepMetadata
from openattn_plugin.attention.planner import Planner
from openattn_plugin.attention.replay import Replayer
from openattn_plugin.integrations.transformers.adapter import CACHE_KEYWORDS, Adapter, given_cache
from openattn_plugin.integrations.transformers.answers import ANSWERS, Answer
from openattn_plugin.integrations.transformers.cache import OpenAttentionCache
from openattn_plugin.integrations.transformers.origin_check import require_same_model
from openattn_plugin.integrations.transformers.replay_support import unsupported_step_reason
from openattn_plugin.integrations.transformers.routing import STEP_KEYWORD
from openattn_plugin.kv_cache.cache import KVCache
from openattn_plugin.kv_cache.history import UNKNOWN_TOKEN
from sparseattn_core.errors import MismatchError


class ModelRunner:
    def __init__(self, adapter: Adapter, planner: Planner, compiles: bool) -> None:
        self.adapter, self.planner, self.compiles = adapter, planner, compiles
        self.origin = adapter.origin()
        self._replay_failure: str | None = None  # After one, replaying is not tried again.

    def forward(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """In place of the decoder's own `forward`."""
        keywords = self._keywords(args, kwargs)
        cache = keywords[self.adapter.cache_keyword]
        if not isinstance(cache, OpenAttentionCache):
            reason = "no cache is used" if cache is None else f"the cache is a {type(cache).__name__}"
            self.planner.stats.count_dense(reason, self.adapter.num_layers)
            return forward(**keywords)
        cache.kv.recover()
        before = cache.kv.state
        try:
            step, replayer = self._plan(cache, forward, keywords)
            output = replayer and self._replay(replayer, step, keywords)
            if output is None:
                output = forward(**self._eager_keywords(step, keywords))
            step.finish()
            return output
        except BaseException:
            if cache.kv.is_in_step or cache.kv.length != before.history.length:
                cache.kv.roll_back(before)
            raise

    def adopt(self, cache: KVCache) -> None:
        """Raise unless the cache is empty or this model's."""
        cache.recover()
        origin = cache.state.origin
        if origin is None or not cache.length:
            cache.set_origin(self.origin)
        elif origin.stamp is not None:
            require_same_model(cache, self.adapter)
        elif origin is not self.origin:
            origin.fingerprint.require_same(
                self.origin.fingerprint, "The cache", "Use it with the model that filled it."
            )
            cache.set_origin(self.origin)
        if cache.length and len(cache.layers) != self.adapter.num_layers:
            raise MismatchError(
                f"The cache has {len(cache.layers)} layers, and the model runs {self.adapter.num_layers}."
            )

    def _keywords(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All the arguments by name, with our cache if the decoder would have made one."""
        keywords = dict(zip(self.adapter.parameter_names, args, strict=False)) | kwargs
        cache, decoder, use_cache = given_cache(keywords), self.adapter.decoder, keywords.get("use_cache")
        if cache is None and not decoder.training and (decoder.config.use_cache if use_cache is None else use_cache):
            cache = OpenAttentionCache()
        if (keywords.get("input_ids") is None) == (keywords.get("inputs_embeds") is None):
            cache = None  # The decoder will raise its own error.
        others = {name: value for name, value in keywords.items() if name not in CACHE_KEYWORDS}
        return others | {self.adapter.cache_keyword: cache}

    @torch.compiler.disable
    def _plan(
        self, cache: OpenAttentionCache, forward: Callable[..., Any], keywords: dict[str, Any]
    ) -> tuple[StepMetadata, Replayer | None]:
        """The step's metadata, and the replayer if that is its back end."""
        if answer := ANSWERS.get(cache):  # `generate()` has adopted the cache.
            _skip_cached_tokens(cache.kv.length, answer, keywords)
            if cache.kv.state.origin is None:
                cache.kv.set_origin(self.origin)
            eager_reason = answer.eager_reason or unsupported_step_reason(forward, keywords) or self._replay_failure
        else:
            self.adopt(cache.kv)
            _skip_padded_positions(cache.kv, keywords)
            eager_reason = "the step is not one of generate()'s"
        token_ids, embeddings, mask = (keywords.get(name) for name in ("input_ids", "inputs_embeds", "attention_mask"))
        if token_ids is None:
            assert embeddings is not None
            token_ids = embeddings.new_full(embeddings.shape[:2], UNKNOWN_TOKEN, dtype=torch.int64)
        has_custom_mask = mask is not None and getattr(mask, "ndim", None) != 2
        call = StepInput(
            token_ids,
            None if has_custom_mask else mask,
            self.adapter.frequencies,
            answer.request if answer else None,
            eager_reason,
            has_custom_mask,
            needs_weights=keywords.get("output_attentions", self.adapter.decoder.config.output_attentions),
        )
        step = self.planner.plan(cache.kv, call)
        return step, answer.replayer if answer and step.eager_reason is None else None

    def _eager_keywords(self, step: StepMetadata, keywords: dict[str, Any]) -> dict[str, Any]:
        if step.dense_reason is None and not any(self.adapter.windows):
            # The token history has the mask, and transformers would wait for the device to read it.
            keywords = keywords | {"attention_mask": None}
        return keywords | {STEP_KEYWORD: step}

    @torch.compiler.disable
    def _replay(self, replayer: Replayer, step: StepMetadata, keywords: dict[str, Any]) -> Any:
        """The decoder's output, or None if the step must run eagerly after all."""
        try:
            hidden = replayer.run(step, keywords["input_ids"], keywords["position_ids"])
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            step.eager_reason = self._replay_failure = f"compiling or capturing failed: {cause}"
            warnings.warn(f"OpenAttention decodes eagerly, since {step.eager_reason}", stacklevel=2)
            replayer.drop_graph()
            step.cache.drop_indexes()  # The kernels may have updated some.
            return None
        return BaseModelOutputWithPast(hidden, keywords[self.adapter.cache_keyword])


def _skip_cached_tokens(num_cached: int, answer: Answer, keywords: dict[str, Any]) -> None:
    """Assisted decoding begins with the whole input, whatever the cache holds, as does 5.17's chunked prefill."""
    token_ids = keywords.get("input_ids")
    if token_ids is not None and num_cached < answer.request.input_len <= token_ids.shape[1]:
        for name in ("input_ids", "position_ids"):
            if keywords.get(name) is not None:
                keywords[name] = keywords[name][:, num_cached:]


def _skip_padded_positions(cache: KVCache, keywords: dict[str, Any]) -> None:
    """A document's padding has no positions, as in `generate()`. The decoder's default positions would count it."""
    document = cache.state.document
    if document and any(document.history.num_padding) and keywords.get("position_ids") is None:
        inputs = keywords["inputs_embeds"] if keywords.get("input_ids") is None else keywords["input_ids"]
        starts = [[cache.length - document.history.num_padding[source]] for source in document.sources]
        keywords["position_ids"] = (torch.tensor(starts) + torch.arange(inputs.shape[1])).to(inputs.device)
