"""Measuring a model's static query geometry."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from openattn_plugin.cluster_index.geometry import Geometry, GeometryHeader
from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.integrations.transformers.api import apply, prefill
from sparseattn_core.errors import InputError


def calibrate(model: Any, prompts: Iterable[Tensor], prompt_set: str = "") -> Geometry:
    """The geometry over `prompts`, each a tensor of token ids. The file records the name `prompt_set`."""
    if not (last := deque(geometries_so_far(model, prompts, prompt_set, None), maxlen=1)):
        raise InputError("There are no prompts to calibrate on. Give at least one.")
    return last[0]


def geometries_so_far(
    model: Any, prompts: Iterable[Tensor], prompt_set: str, earlier: Geometry | None
) -> Iterator[Geometry]:
    """The geometry after each prompt, going on from `earlier`."""
    adapter = Adapter(model)
    adapter.require_all_heads("calibrate a geometry")
    adapter.require_equal_layers("calibrate a geometry")
    origin = {
        "fingerprint": adapter.fingerprint(),
        "model": adapter.model.config.name_or_path,
        "prompt_set": prompt_set,
    }
    mean, tokens, count = torch.zeros(()), 0, 0
    if earlier is not None:
        earlier.header.fingerprint.require_same(origin["fingerprint"], earlier.source, "Delete it, to start anew.")
        mean, tokens, count = earlier.moments, earlier.header.tokens, earlier.header.prompts
    with apply(model):
        for token_ids in prompts:
            cache = prefill(model, token_ids)
            sums = torch.stack([memory.moment_sum.sum(0).float().cpu() for memory in cache.kv.state.queries])
            if not (is_finite := sums.isfinite().flatten(1).all(1)).all():
                raise InputError(
                    f"Layer {int(is_finite.byte().argmin())} has NaN or infinite queries. "
                    "Calibrate in bfloat16 or float32, on a model whose dense output is sound."
                )
            sequences, length = cache.token_ids.shape
            mean = (mean * tokens + sums) / (tokens + sequences * length)
            tokens, count = tokens + sequences * length, count + sequences
            yield Geometry(GeometryHeader(**origin, prompts=count, tokens=tokens), mean)
