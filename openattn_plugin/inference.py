"""Switching OpenAttention on and off, and indexing a document."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from openattn_plugin.adapter import Adapter, empty_like_output
from openattn_plugin.cache import OpenAttentionCache
from openattn_plugin.generation import generate_with_cache
from openattn_plugin.geometry import Geometry
from openattn_plugin.ops.layout import READ_ALL
from openattn_plugin.ops.settings import Settings
from openattn_plugin.report import Report, Tally
from openattn_plugin.routing import route
from openattn_plugin.steps import FORWARD_KEYWORD, Stepper
from sparseattn_core.backends import Backend, require_backend
from sparseattn_core.errors import InputError
from sparseattn_core.fingerprint import adapters_in_force
from sparseattn_core.patching import wrap_method
from sparseattn_core.schema import require_share


def _forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    stand_in = kwargs.pop(FORWARD_KEYWORD, None)
    output = None if stand_in is None else stand_in(forward, kwargs)
    return forward(*args, **kwargs) if output is None else output


class _Patch:
    """The changes to one model, which its runs share. The latest run that hasn't ended decides."""

    def __init__(self, adapter: Adapter) -> None:
        self.steppers: list[Stepper] = []
        self._undo = ExitStack()
        self._undo.enter_context(adapter.decoder.register_forward_pre_hook(self._before_forward, with_kwargs=True))
        for attention in adapter.attentions:
            self._undo.callback(route(attention))
        self._undo.callback(wrap_method(adapter.decoder, "forward", _forward))
        if hasattr(adapter.model, "generate"):
            self._undo.callback(wrap_method(adapter.model, "generate", self._generate))

    def __getstate__(self) -> dict[str, Any]:
        """No run could end on a copy or a pickle of the model, so that is stock."""
        return {"steppers": []}

    @torch.compiler.disable
    def _before_forward(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        return ((), self.steppers[-1].prepare(args, kwargs)) if self.steppers else None

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.steppers:
            return generate(*args, **kwargs)
        return generate_with_cache(generate, self.steppers[-1], *args, **kwargs)

    def leave(self, stepper: Stepper) -> None:
        if stepper in self.steppers:
            self.steppers.remove(stepper)
            if not self.steppers:
                self._undo.close()
                del _PATCHES[id(stepper.adapter.decoder)]


# By the decoder's id. The decoder's hook keeps the patch alive, so a dropped model is freed.
_PATCHES: weakref.WeakValueDictionary[int, _Patch] = weakref.WeakValueDictionary()


class Run:
    """Sparse decoding that is switched on until `remove()`, or the end of a `with` block."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        key = id(stepper.adapter.decoder)
        self._patch = _PATCHES[key] = _PATCHES.get(key) or _Patch(stepper.adapter)
        self._patch.steppers.append(stepper)

    def report(self) -> Report:
        return self._stepper.tally.report()

    def remove(self) -> None:
        self._patch.leave(self._stepper)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def apply(
    model: Any,
    budget: float | None = None,
    geometry: Geometry | str | Path | None = None,
    preset: str = "default",
    *,
    backend: Backend = "auto",
    compile: bool = True,
    sparse_questions: bool = False,
    allow_other_weights: bool = False,
    **overrides: Any,
) -> Run:
    """Switch sparse decoding on.

    Args:
        model: A transformers Llama, Mistral, Qwen2 or Qwen3.
        budget: The share of the cached rows that a query reads. With none, a safe one for the length, and dense
            where that would be slower.
        geometry: A `Geometry`, a path, or `hf://owner/repo/file`. With none, the prompt's own queries stand for it.
        preset: "default" or "paper".
        backend: "auto" takes the Triton kernels wherever they can run. "triton" raises where they can't.
        compile: On CUDA, `generate()` compiles its decode steps and replays them from graphs, unless this is false.
        sparse_questions: Read what follows an indexed document sparsely too, one token at a time.
        allow_other_weights: Accept the geometry of another checkpoint of the same architecture.
        overrides: Single settings: see `Settings`.
    """
    require_backend(backend)
    if budget is not None:
        require_share("budget", budget)
    settings, adapter = Settings.from_preset(preset, **overrides), Adapter(model)
    fingerprint = adapter.fingerprint()
    if geometry is not None:
        geometry = geometry if isinstance(geometry, Geometry) else Geometry.load(geometry)
        remedy = "Calibrate this one, leave the geometry out, or pass allow_other_weights=True in Python."
        geometry.header.fingerprint.require_same(fingerprint, geometry.source, None if allow_other_weights else remedy)
    options = backend, sparse_questions, compile
    return Run(Stepper(adapter, fingerprint, settings, budget, geometry, *options, Tally(settings)))


@torch.no_grad()
def prefill(model: Any, prompt: Tensor | list[int], attention_mask: Tensor | None = None) -> OpenAttentionCache:
    """Read token ids, (tokens,) or (batch, tokens), into a new cache, inside `apply`. No logits are made."""
    if not isinstance(prompt, Tensor | list | tuple):
        raise InputError(f"Give token ids, as a tensor or a list, not a {type(prompt).__name__}.")
    adapter, token_ids = Adapter(model), torch.atleast_2d(torch.as_tensor(prompt))
    if token_ids.ndim != 2 or not token_ids.numel() or token_ids.is_floating_point():
        raise InputError(
            f"Give token ids, (tokens,) or (batch, tokens), not {token_ids.dtype} {list(token_ids.shape)}."
        )
    if token_ids.min() < 0 or token_ids.max() >= adapter.model.config.vocab_size:
        raise InputError("A token id is outside the model's vocabulary. Use the model's own tokenizer.")
    inputs = {"input_ids": token_ids}
    if attention_mask is not None:  # Positions as `generate()` counts them.
        attention_mask = torch.atleast_2d(attention_mask)
        inputs |= {"attention_mask": attention_mask, "position_ids": (attention_mask.cumsum(-1) - 1).clamp(min=0)}
    device = empty_like_output(adapter.decoder.embed_tokens).device
    cache = OpenAttentionCache()
    adapter.decoder(**{name: value.to(device) for name, value in inputs.items()}, **{adapter.cache_keyword: cache})
    return cache


def index(model: Any, document_ids: Tensor | list[int], attention_mask: Tensor | None = None) -> OpenAttentionCache:
    """Prefill and cluster a document once, with the settings of the active `apply`, for any number of questions."""
    if (patch := _PATCHES.get(id(Adapter(model).decoder))) is None:
        raise InputError("`index` takes its settings from the plugin. Call it inside `openattn.apply(model)`.")
    stepper, cache = patch.steppers[-1], prefill(model, document_ids, attention_mask)
    cache.document_tokens, cache.prompt_rows = cache.ledger.length, cache.ledger.real_rows
    cache.adapters = adapters_in_force(stepper.adapter.decoder)
    context = stepper.context(cache, stepper.choose_backend(cache)[0])
    if stepper.budget != 1 and any(layout != READ_ALL for layout in context.plan.layouts):
        for layer in cache.layers:
            layer.fit(context)
    return cache
