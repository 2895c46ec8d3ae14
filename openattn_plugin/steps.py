"""Deciding, before each forward call, whether its attention is sparse, and whether it is replayed."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPast

from openattn_plugin.adapter import CACHE_KEYWORDS, Adapter
from openattn_plugin.automatic import fit_next_layer, reason_to_stay_dense
from openattn_plugin.cache import OpenAttentionCache
from openattn_plugin.geometry import Geometry
from openattn_plugin.layer import Context
from openattn_plugin.layer_steps import Step, dense_step, prefill_step, sparse_step
from openattn_plugin.ledger import UNKNOWN_TOKEN
from openattn_plugin.ops.layout import READ_ALL
from openattn_plugin.ops.settings import Settings
from openattn_plugin.replay.obstacles import step_obstacle
from openattn_plugin.replay.replayer import Replayer
from openattn_plugin.report import Tally
from openattn_plugin.routing import STEP_KEYWORD
from sparseattn_core.backends import Backend, choose_backend
from sparseattn_core.fingerprint import Fingerprint

FORWARD_KEYWORD = "openattn_forward"  # The forward hook passes what may stand in for the whole decoder by this name.


@dataclass(eq=False)
class Stepper:
    adapter: Adapter
    fingerprint: Fingerprint
    settings: Settings
    budget: float | None
    geometry: Geometry | None
    backend: Backend
    sparse_questions: bool
    compiles: bool
    tally: Tally
    # By the id of each cache that `generate()` is filling: its replayer, or why it has none.
    answers: dict[int, Replayer | str] = field(default_factory=dict, init=False)
    failure: str | None = field(default=None, init=False)  # Of a replayer. It is not tried again.

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The decoder's keywords, with a cache if it would have made one, and the step for its layers."""
        keywords = dict(zip(self.adapter.parameter_names, args, strict=False)) | kwargs
        caches = [keywords.pop(name, None) for name in CACHE_KEYWORDS]
        cache = next((cache for cache in caches if cache is not None), None)
        decoder, use_cache = self.adapter.decoder, keywords.get("use_cache")
        if cache is None and not decoder.training and (decoder.config.use_cache if use_cache is None else use_cache):
            cache = OpenAttentionCache()
        if isinstance(cache, OpenAttentionCache):
            step = self._record(cache, keywords)
        else:
            step = partial(
                dense_step,
                self.tally,
                "no cache is used" if cache is None else f"the cache is a {type(cache).__name__}",
            )
        return {**keywords, self.adapter.cache_keyword: cache, STEP_KEYWORD: step}

    def _record(self, cache: OpenAttentionCache, keywords: dict[str, Any]) -> Step:
        _skip_cached_tokens(cache, keywords)
        token_ids, embeddings, mask = map(keywords.get, ("input_ids", "inputs_embeds", "attention_mask"))
        if token_ids is None:
            if embeddings is None:
                return partial(dense_step, self.tally, "there is no input")
            token_ids = embeddings.new_full(embeddings.shape[:2], UNKNOWN_TOKEN, dtype=torch.int64)
        self.adopt(cache)
        if mask is not None and getattr(mask, "ndim", None) != 2:
            mask = None
            if cache.custom_mask_start is None:
                cache.custom_mask_start = cache.ledger.length
        is_past_prompt = cache.ledger.length >= max(cache.input_tokens, 1) and cache.layers[-1].has_queries
        is_decoding = token_ids.shape[1] == 1 and is_past_prompt
        if is_decoding and cache.prompt_rows is None:
            cache.prompt_rows = cache.ledger.real_rows
        cache.ledger.append(token_ids, mask)
        if not is_decoding:
            if mask is not None and cache.ledger.adopt_mask(mask):
                cache.forget_clusters()
            # A draft's check stays dense: each rejection would have the index built again.
            is_draft = 0 < cache.input_tokens <= cache.ledger.length - token_ids.shape[1]
            if not self.sparse_questions or cache.prompt_rows is None or is_draft:
                return partial(prefill_step, self.tally, cache, self.adapter.frequencies)
        backend, backend_reason = self.choose_backend(cache)
        eager_reason = self._reason_for_eager(cache, keywords, backend_reason) if is_decoding else "it decodes nothing"
        choice = self._choose_context(cache, keywords, backend, is_replayed=eager_reason is None)
        context, reason = (None, choice) if isinstance(choice, str) else (choice, backend_reason)
        if eager_reason is None:
            inputs = {name: keywords.get(name) for name in ("input_ids", "inputs_embeds", "position_ids")}
            keywords[FORWARD_KEYWORD] = partial(self._replay, cache, inputs, context, reason)
        elif is_decoding:
            self.tally.count_step(eager_reason)
        if context is None:
            return partial(dense_step, self.tally, str(reason))
        contexts = [context] if is_decoding else _token_contexts(cache, context, token_ids.shape[1], self.budget)
        if not any(self.adapter.windows):  # The ledger has it, and transformers would wait for the device to read it.
            keywords["attention_mask"] = None
        return partial(sparse_step, self.tally, cache, contexts, reason)

    def adopt(self, cache: OpenAttentionCache) -> None:
        """Check that a cache is this model's, and drop the rows of a call that was interrupted between layers."""
        if cache.fingerprint is not None and cache.fingerprint is not self.fingerprint:
            cache.fingerprint.require_same(self.fingerprint, "The cache", "Use it with the model that filled it.")
        cache.truncate(cache.get_seq_length(len(self.adapter.attentions) - 1))
        if any(self.adapter.windows):
            for layer, window in zip(cache.layers, self.adapter.windows, strict=False):
                layer.window = window
        cache.fingerprint, cache.model_name = self.fingerprint, self.adapter.model.config.name_or_path

    def choose_backend(self, cache: OpenAttentionCache) -> tuple[Backend, str | None]:
        """With the reason why it isn't Triton, if it isn't."""
        with torch.no_grad():
            keys = {layer.device: layer.storage.keys for layer in cache.layers}.values()
            choices = [choose_backend(self.backend, own, obstacle=self.settings.kernel_obstacle()) for own in keys]
        return min(choices, key=lambda choice: choice[0] == "triton")

    def context(self, cache: OpenAttentionCache, backend: Backend) -> Context:
        """What the layers need for a sparse step now."""
        if self.geometry is not None:
            cache.use_geometry(self.geometry, self.adapter.own_heads)
        ledger = cache.ledger
        plan = cache.plan(ledger.real_rows, self.budget, self.settings)
        return Context(plan, ledger.is_real, ledger.real_rows, self.adapter.frequencies, backend)

    def _reason_for_eager(
        self, cache: OpenAttentionCache, keywords: dict[str, Any], backend_reason: str | None
    ) -> str | None:
        replayer = self.answers.get(id(cache), "the step is not one of generate()'s")
        if isinstance(replayer, str):
            return replayer
        if cache.custom_mask_start is not None:
            return "the attention mask is a custom one"
        if keywords.get("input_ids") is None or keywords.get("position_ids") is None:
            return "the step has no token ids or no positions"
        return f"the kernels can't run, since {backend_reason}" if backend_reason else self.failure

    def _choose_context(
        self, cache: OpenAttentionCache, keywords: dict[str, Any], backend: Backend, is_replayed: bool
    ) -> Context | str:
        """Or why the step is dense."""
        if self.budget == 1:
            return "the budget is 1"
        if cache.custom_mask_start is not None:
            return "the attention mask is a custom one"
        if keywords.get("output_attentions", self.adapter.decoder.config.output_attentions):
            return "the attention weights are asked for"
        context = self.context(cache, backend)
        if self.budget is None and (reason := reason_to_stay_dense(cache, context, is_replayed)):
            return reason
        if all(layout == READ_ALL for layout in context.plan.layouts):
            return "the context is too short for the budget"
        if self.budget is None and is_replayed and fit_next_layer(cache, context):
            return "the index is being built, a layer at each step"
        return context

    @torch.compiler.disable
    def _replay(
        self,
        cache: OpenAttentionCache,
        inputs: dict[str, Any],
        context: Context | None,
        reason: str | None,
        forward: Callable[..., Any],
        keywords: dict[str, Any],
    ) -> BaseModelOutputWithPast | None:
        """In place of `forward(**keywords)`, or None if that must run after all."""
        replayer = self.answers[id(cache)]
        assert isinstance(replayer, Replayer)
        if obstacle := step_obstacle(forward, keywords, inputs):
            self.answers[id(cache)] = obstacle
            self.tally.count_step(obstacle)
            return None
        try:
            hidden = replayer.step(inputs["input_ids"], inputs["position_ids"], context)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            self.failure = f"compiling or capturing failed: {cause}"
            warnings.warn(f"OpenAttention decodes eagerly, since {self.failure}", stacklevel=2)
            self.tally.count_step(self.failure)
            return None
        if context is None:
            self.tally.dense_calls[str(reason)] += len(cache.layers)
        else:
            self.tally.count_sparse(len(cache.layers), context.backend, reason)
        return BaseModelOutputWithPast(hidden, cache)


def _token_contexts(cache: OpenAttentionCache, last: Context, tokens: int, budget: float | None) -> list[Context]:
    """What each of the last `tokens` tokens would have had in a step of its own."""
    counts = cache.ledger.is_real[:, : cache.ledger.length].cumsum(-1)[:, -tokens:].T.tolist()
    return [last._replace(plan=cache.plan(rows, budget, last.plan.settings), real_rows=rows) for rows in counts]


def _skip_cached_tokens(cache: OpenAttentionCache, keywords: dict[str, Any]) -> None:
    """Assisted decoding begins with the whole input, whatever the cache holds, as does 5.17's chunked prefill."""
    token_ids = keywords.get("input_ids")
    if token_ids is not None and cache.ledger.length < cache.input_tokens <= token_ids.shape[1]:
        for name in ("input_ids", "position_ids"):
            if keywords.get(name) is not None:
                keywords[name] = keywords[name][:, cache.ledger.length :]
