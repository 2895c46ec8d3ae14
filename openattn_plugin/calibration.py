"""Measuring a model's static query geometry."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from openattn_plugin.adapter import Adapter
from openattn_plugin.geometry import Geometry, GeometryHeader
from openattn_plugin.inference import apply, prefill
from sparseattn_core.errors import InputError


def calibrate(model: Any, prompts: Iterable[Tensor], prompt_set: str = "") -> Geometry:
    """The geometry over `prompts`, each a tensor of token ids. The file records the name `prompt_set`."""
    adapter = Adapter(model)
    adapter.require_all_heads("calibrate a geometry")
    sums, tokens, count = torch.zeros(()), 0, 0
    with apply(model):
        for token_ids in prompts:
            cache = prefill(model, token_ids)
            own = torch.stack([layer.queries.moment_sum.sum(0).float().cpu() for layer in cache.layers])
            if not (is_finite := own.isfinite().flatten(1).all(1)).all():
                raise InputError(
                    f"Layer {int(is_finite.byte().argmin())} has NaN or infinite queries. "
                    "Calibrate in bfloat16 or float32, on a model whose dense output is sound."
                )
            sums, tokens, count = sums + own, tokens + cache.token_ids.numel(), count + len(cache.token_ids)
    if not count:
        raise InputError("There are no prompts to calibrate on. Give at least one.")
    name, fingerprint = adapter.model.config.name_or_path, adapter.fingerprint()
    header = GeometryHeader(fingerprint=fingerprint, model=name, prompt_set=prompt_set, prompts=count, tokens=tokens)
    return Geometry(header, sums / tokens)
