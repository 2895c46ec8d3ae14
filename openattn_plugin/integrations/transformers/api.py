"""Switching OpenAttention on and off, and indexing a document."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from openattn_plugin.attention.planner import Planner
from openattn_plugin.attention.prefill_plan import Prefill, PrefillOptions
from openattn_plugin.attention.report import Report
from openattn_plugin.cluster_index.geometry import Geometry
from openattn_plugin.cluster_index.layout import Budget, require_budget
from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.integrations.transformers.cache import OpenAttentionCache, OuterCall
from openattn_plugin.integrations.transformers.origin_check import stamped_origin
from openattn_plugin.integrations.transformers.patch import Patch
from openattn_plugin.integrations.transformers.runner import ModelRunner
from openattn_plugin.settings import Settings
from sparseattn_core.backends import Backend, require_backend
from sparseattn_core.errors import InputError
from sparseattn_core.runs import Run


def apply(
    model: Any,
    budget: Budget = None,
    geometry: Geometry | str | Path | None = None,
    preset: str = "default",
    *,
    prefill: Prefill = "auto",
    prefill_density: float | None = None,
    backend: Backend = "auto",
    compile: bool = True,
    sparse_questions: bool = False,
    allow_other_weights: bool = False,
    **overrides: Any,
) -> Run[Report]:
    """Switch sparse decoding on.

    Args:
        model: A transformers language model, or a vision model that has one.
        budget: The share of the cached tokens that a query reads. Under "adaptive" each head reads what its
            attention needs. With none, the budget is adaptive, and steps stay dense where that is faster.
        geometry: A `Geometry`, a path, or `hf://owner/repo/file`. With none, the prompt's own queries stand for it.
        preset: "default" or "paper".
        prefill: "auto" reads a long prompt sparsely where that is faster. "sparse" does at any length, and in `index`.
        prefill_density: The share of the causal blocks that a sparse prefill keeps. With none, each head keeps what it
            needs.
        backend: "auto" takes the Triton kernels wherever they can run. "triton" raises where they can't.
        compile: On CUDA, `generate()` compiles its decode steps and replays them from graphs, unless this is false.
        sparse_questions: Read what follows an indexed document sparsely too, one token at a time.
        allow_other_weights: Accept the geometry of another checkpoint of the same architecture.
        overrides: Single settings: see `Settings`.
    """
    require_backend(backend)
    require_budget(budget)
    settings, adapter = Settings.from_preset(preset, **overrides), Adapter(model)
    options = PrefillOptions.of(prefill, prefill_density, is_exact=budget == 1 or settings.preset == "paper")
    if geometry is not None:
        geometry = geometry if isinstance(geometry, Geometry) else Geometry.load(geometry)
        remedy = "Calibrate this one, leave the geometry out, or pass allow_other_weights=True in Python."
        made_for = geometry.header.fingerprint
        made_for.require_same(adapter.fingerprint(), geometry.source, None if allow_other_weights else remedy)
    planner = Planner(settings, budget, geometry, backend, sparse_questions, adapter.local_heads(), options)
    runner, patch = ModelRunner(adapter, planner, compile), Patch.of(model)
    patch.add(runner)
    return Run(planner.stats.report, partial(patch.remove, runner))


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
    if token_ids.min() < 0 or token_ids.max() >= adapter.decoder.config.vocab_size:
        raise InputError("A token id is outside the model's vocabulary. Use the model's own tokenizer.")
    inputs = {"input_ids": token_ids}
    if attention_mask is not None:  # Positions as `generate()` counts them.
        attention_mask = torch.atleast_2d(torch.as_tensor(attention_mask))
        inputs |= {"attention_mask": attention_mask, "position_ids": (attention_mask.cumsum(-1) - 1).clamp(min=0)}
    device = adapter.like_embeddings().device
    cache = OpenAttentionCache()
    adapter.rope.reset()
    with cache.in_outer_call(OuterCall(num_wanted=0)):
        adapter.decoder(**{name: value.to(device) for name, value in inputs.items()}, **{adapter.cache_keyword: cache})
    return cache


def index(model: Any, document_ids: Tensor | list[int], attention_mask: Tensor | None = None) -> OpenAttentionCache:
    """Prefill and cluster a document once, with the settings of the active `apply`, for any number of questions."""
    if not (patch := Patch.find(model)) or not (runner := patch.runner()):
        raise InputError("`index` takes its settings from the plugin. Call it inside `openattn.apply(model)`.")
    runner.adapter.require_rewindable("index a document")
    cache = prefill(model, document_ids, attention_mask)
    cache.kv.set_origin(stamped_origin(runner.adapter, max(1, *cache.kv.state.history.num_valid)))
    runner.planner.index_document(cache.kv, runner.adapter.rotation)
    return cache
