"""The changes to one model: its attention is routed, and its `forward` and `generate` methods are wrapped."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch

from openattn_plugin.attention.planner import Planner
from openattn_plugin.integrations.transformers.adapter import CACHE_KEYWORDS, Adapter, cache_keyword_of, given_cache
from openattn_plugin.integrations.transformers.cache import OpenAttentionCache, OuterCall
from openattn_plugin.integrations.transformers.features import require_supported as require_supported
from openattn_plugin.integrations.transformers.generation import generate_with_cache
from openattn_plugin.integrations.transformers.registration import ATTENTION_NAME
from openattn_plugin.integrations.transformers.routing import attention_modules, route
from openattn_plugin.integrations.transformers.runner import ModelRunner
from openattn_plugin.prefill.selection import DENSE_TOKENS
from openattn_plugin.settings import Settings
from sparseattn_core.patching import wrap_method

_ATTRIBUTE = "_openattn_patch"  # On the decoder, so that a dropped model is freed with its patch.


class Patch:
    """Every `apply` on a model shares one. The latest that hasn't ended decides what the wrappers do."""

    def __init__(self, adapter: Adapter) -> None:
        self._model = self._decoder = adapter.decoder
        self._runners: list[ModelRunner] = []
        self._default: ModelRunner | None = None
        self._undo = ExitStack()
        setattr(self._decoder, _ATTRIBUTE, self)
        self._undo.callback(delattr, self._decoder, _ATTRIBUTE)
        for attention in attention_modules(self._decoder).values():
            self._undo.callback(route(attention))
        self._undo.callback(wrap_method(self._decoder, "forward", self._decoder_forward))

    @classmethod
    def find(cls, model: Any) -> Self | None:
        return vars(Adapter(model).decoder).get(_ATTRIBUTE)

    @classmethod
    def of(cls, model: Any) -> Self:
        """The model's patch, which is made now if it has none."""
        adapter = Adapter(model)
        patch = vars(adapter.decoder).get(_ATTRIBUTE) or cls(adapter)
        if adapter.model is not patch._decoder and adapter.model is not patch._model:
            patch._model = adapter.model
            patch._undo.callback(wrap_method(adapter.model, "forward", patch._model_forward))
            if hasattr(adapter.model, "generate"):
                patch._undo.callback(wrap_method(adapter.model, "generate", patch._generate))
        return patch

    @classmethod
    def install_if_decoder(cls, model: Any) -> None:
        """A vision tower gets its model's `attn_implementation` too. It has nothing to decode, and runs PyTorch's."""
        if cache_keyword_of(model.get_decoder()):
            cls.of(model)

    def __getstate__(self) -> dict[str, Any]:
        """No `apply` could end on a copy or a pickle of the model, so none is in force there."""
        return vars(self) | {"_runners": [], "_default": None, "_undo": ExitStack()}

    def add(self, runner: ModelRunner) -> None:
        self._runners.append(runner)

    def remove(self, runner: ModelRunner) -> None:
        self._runners.remove(runner)
        if not self._runners and not self._is_named_in_config():
            self._undo.close()

    @torch.compiler.disable
    def runner(self) -> ModelRunner | None:
        if self._runners:
            return self._runners[-1]
        if not self._is_named_in_config():
            return None
        if self._default is None:  # Not sooner: a model that has just been built has no weights.
            self._default = ModelRunner(Adapter(self._model), Planner(Settings.from_preset()), compiles=True)
        return self._default

    def _is_named_in_config(self) -> bool:
        is_installed = vars(self._decoder).get(_ATTRIBUTE) is self
        return is_installed and self._decoder.config._attn_implementation == ATTENTION_NAME

    def _decoder_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        runner = self.runner()
        return runner.forward(forward, args, kwargs) if runner else forward(*args, **kwargs)

    def _model_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A call that fails after its decoder has run, as when the logits don't fit in memory, can be made again."""
        runner = self.runner() if len(args) < 2 and given_cache(kwargs) is None else None
        # Made here, the cache learns the token ids that the decoder won't be given.
        if runner and runner.adapter.is_wrapped and (made := runner.cache_for(kwargs)) is not None:
            kwargs = {name: x for name, x in kwargs.items() if name not in CACHE_KEYWORDS}
            kwargs[runner.adapter.cache_keyword] = made
        if not isinstance(cache := given_cache(kwargs), OpenAttentionCache):
            return forward(*args, **kwargs)
        cache.kv.recover()
        before = cache.kv.state
        token_ids, kept = args[0] if args else kwargs.get("input_ids"), kwargs.get("logits_to_keep")
        num_wanted = kept if isinstance(kept, int) and 0 < kept <= DENSE_TOKENS else None
        try:
            with cache.in_outer_call(OuterCall(token_ids, kwargs.get("attention_mask"), num_wanted)):
                return forward(*args, **kwargs)
        except BaseException:
            if cache.kv.length != before.history.length:
                cache.kv.roll_back(before)
            raise

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        runner = self.runner()
        return generate_with_cache(generate, runner, args, kwargs) if runner else generate(*args, **kwargs)
