"""One forward step of a transformers decoder: describe it to the planner, run it on one back end, and commit it."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from openattn_plugin.attention.metadata import StepInput, StepMetadata
from openattn_plugin.attention.planner import Planner
from openattn_plugin.attention.prefill_plan import Prompt
from openattn_plugin.attention.replay import Replayer
from openattn_plugin.integrations.transformers.adapter import CACHE_KEYWORDS, Adapter, given_cache
from openattn_plugin.integrations.transformers.answers import ANSWERS, Answer
from openattn_plugin.integrations.transformers.cache import OpenAttentionCache, OuterCall
from openattn_plugin.integrations.transformers.origin_check import require_same_model
from openattn_plugin.integrations.transformers.replay_support import OUTPUT_OPTIONS, unsupported_step_reason
from openattn_plugin.integrations.transformers.routing import STEP_KEYWORD, RoutedStep, unread_mask
from openattn_plugin.kv_cache.cache import KVCache
from openattn_plugin.kv_cache.history import UNKNOWN_TOKEN
from sparseattn_core.errors import MismatchError, UnsupportedError


class ModelRunner:
    def __init__(self, adapter: Adapter, planner: Planner, compiles: bool) -> None:
        self.adapter, self.planner, self.compiles = adapter, planner, compiles
        self.origin = adapter.origin()
        self._numbers = {layer.layer_idx: n for n, layer in enumerate(adapter.behaviour.layers)}
        # With no RoPE, a decoder such as OPT's may count its positions from the mask.
        self._needs_mask = any(adapter.windows) or not adapter.rope.tables
        self._needs_mask |= adapter.behaviour.has_recurrent_state or adapter.behaviour.needs_cache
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
            cache.recurrent_len = cache.kv.length
            return output
        except BaseException:
            if cache.kv.is_in_step or cache.kv.length != before.history.length:
                cache.kv.roll_back(before)
            raise

    def adopt(self, cache: OpenAttentionCache) -> None:
        """Raise unless the cache is empty or this model's."""
        self._adopt(cache.kv)
        if self.adapter.behaviour.has_recurrent_state and not cache.kv.length:
            cache.start_recurrent_layers(self.adapter.decoder.config)

    def _adopt(self, cache: KVCache) -> None:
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

    def cache_for(self, keywords: dict[str, Any]) -> Any:
        """The call's cache, or ours if the decoder would have made one."""
        cache, decoder, use_cache = given_cache(keywords), self.adapter.decoder, keywords.get("use_cache")
        if cache is None and not decoder.training and (decoder.config.use_cache if use_cache is None else use_cache):
            return OpenAttentionCache()
        return cache

    def _keywords(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All the arguments by name."""
        keywords = dict(zip(self.adapter.parameter_names, args, strict=False)) | kwargs
        cache = self.cache_for(keywords)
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
            self.adopt(cache)
            _skip_padded_positions(cache.kv, keywords)
            eager_reason = "the step is not one of generate()'s"
        if cache.recurrent:
            if cache.recurrent_len != cache.kv.length:
                raise MismatchError(
                    "A failed call or a rewind has spoilt the cache's recurrent layers. Start a new cache."
                )
            cache.recurrent_len = None  # They change in place, so a step that fails can't be undone.
        token_ids, mask = _token_ids_and_mask(keywords, cache.outer_call)
        has_custom_mask, positions = mask is not None and getattr(mask, "ndim", None) != 2, keywords.get("position_ids")
        call = StepInput(
            token_ids,
            None if has_custom_mask else mask,
            positions[-1] if positions is not None and positions.ndim == 3 else positions,  # Text has equal axes.
            self.adapter.rotation,
            answer.request if answer else None,
            eager_reason,
            has_custom_mask,
            needs_weights=keywords.get("output_attentions", self.adapter.decoder.config.output_attentions),
            prompt=self._prompt(cache, answer, keywords, token_ids.shape[1]),
        )
        step = self.planner.plan(cache.kv, call)
        return step, answer.replayer if answer and step.eager_reason is None else None

    def _prompt(
        self, cache: OpenAttentionCache, answer: Answer | None, keywords: dict[str, Any], num_new: int
    ) -> Prompt | None:
        """None unless the call uses only its last outputs, and its mask is known to be causal."""
        num_wanted, mask = cache.outer_call.num_wanted, keywords.get("attention_mask")
        if num_wanted is None or num_new == 1 or torch.is_grad_enabled():
            return None
        if mask is not None and getattr(mask, "ndim", None) != 2:
            return None
        if any(keywords.get(name) or getattr(self.adapter.decoder.config, name, False) for name in OUTPUT_OPTIONS):
            return None
        to_come = answer.request.input_len - cache.kv.length - num_new if answer and answer.request.input_len else 0
        head_dim = max(layer.head_dim for layer in self.adapter.behaviour.layers)
        like = self.adapter.like_embeddings().new_empty(0, head_dim)
        return Prompt(num_wanted, to_come, like, may_unhide=answer is None and num_wanted > 0)

    def _eager_keywords(self, step: StepMetadata, keywords: dict[str, Any]) -> dict[str, Any]:
        if step.dense_reason is None and not self._needs_mask:
            # The token history has the mask, and transformers would wait for the device to read it.
            keywords = keywords | {"attention_mask": None}
        elif step.prefill and not self._needs_mask:  # Its mask for a padded batch would have tokens × tokens items.
            keywords = keywords | {"attention_mask": unread_mask(step.call.token_ids)}
        return keywords | {STEP_KEYWORD: RoutedStep(step, self._numbers)}

    @torch.compiler.disable
    def _replay(self, replayer: Replayer, step: StepMetadata, keywords: dict[str, Any]) -> Any:
        """The decoder's output, or None if the step must run eagerly after all."""
        try:
            hidden = replayer.run(step, self._replayed_inputs(keywords, len(step.call.token_ids)))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            step.eager_reason = self._replay_failure = f"compiling or capturing failed: {cause}"
            warnings.warn(f"OpenAttention decodes eagerly, since {step.eager_reason}", stacklevel=2)
            replayer.drop_graph()
            step.cache.drop_indexes()  # The kernels may have updated some.
            return None
        return self.adapter.behaviour.output_type(hidden, keywords[self.adapter.cache_keyword])

    def _replayed_inputs(self, keywords: dict[str, Any], batch_size: int) -> dict[str, Tensor]:
        names = (name for name in self.adapter.parameter_names if name != "attention_mask")
        inputs = {name: x for name in names if isinstance(x := keywords.get(name), Tensor)}
        return inputs | {
            "position_ids": inputs["position_ids"].expand(*inputs["position_ids"].shape[:-2], batch_size, 1)
        }


def _token_ids_and_mask(keywords: dict[str, Any], outer: OuterCall) -> tuple[Tensor, Any]:
    """The decoder's own, or those that a wrapping model made its inputs from."""
    token_ids, mask = keywords.get("input_ids"), keywords.get("attention_mask")
    if token_ids is not None:
        return token_ids, mask
    shape = (embeddings := keywords["inputs_embeds"]).shape[:2]
    if getattr(outer.token_ids, "shape", None) != shape:
        return embeddings.new_full(shape, UNKNOWN_TOKEN, dtype=torch.int64), mask
    return outer.token_ids, mask if getattr(mask, "ndim", None) == 2 else outer.mask


def _skip_cached_tokens(num_cached: int, answer: Answer, keywords: dict[str, Any]) -> None:
    """Assisted decoding begins with the whole input, whatever the cache holds, as does 5.17's chunked prefill."""
    token_ids, embeddings = keywords.get("input_ids"), keywords.get("inputs_embeds")
    if embeddings is not None and 0 < num_cached < answer.request.input_len <= embeddings.shape[1]:
        raise UnsupportedError("Drafts can't follow cached tokens in a vision model, or with inputs_embeds.")
    if token_ids is not None and num_cached < answer.request.input_len <= token_ids.shape[1]:
        for name in ("input_ids", "position_ids"):
            if keywords.get(name) is not None:
                keywords[name] = keywords[name][..., num_cached:]


def _skip_padded_positions(cache: KVCache, keywords: dict[str, Any]) -> None:
    """A document's padding has no positions, as in `generate()`. The decoder's default positions would count it."""
    document = cache.state.document
    if document and any(document.history.num_padding) and keywords.get("position_ids") is None:
        inputs = keywords["inputs_embeds"] if keywords.get("input_ids") is None else keywords["input_ids"]
        starts = [[cache.length - document.history.num_padding[source]] for source in document.sources]
        keywords["position_ids"] = (torch.tensor(starts) + torch.arange(inputs.shape[1])).to(inputs.device)
