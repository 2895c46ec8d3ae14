"""Queries, keys and values of a few layers of a trained model."""

from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Self

import torch
from torch import Tensor

from openattn_plugin.cluster_index.rope import rotate
from openattn_plugin.integrations.transformers.adapter import Adapter
from openattn_plugin.integrations.transformers.api import apply, prefill
from sparseattn_core.artifacts import Header, load_artifact, save_artifact

_LAYERS = 4
_QUERIES = 512


class _RecordingHeader(Header):
    kind = "recording"
    format_version = 1


@dataclass(frozen=True)
class Recording:
    """(layers, heads, tokens, head dim), after RoPE. Only the last queries are kept."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    frequencies: Tensor

    @classmethod
    def of(cls, model: Any, tokenizer: Any, tokens: int = 7000) -> Self:
        """Evenly spaced layers, on the language reference that comes with Python."""
        adapter, outputs = Adapter(model), []
        layers = [(2 * n + 1) * len(adapter.attentions) // (2 * _LAYERS) for n in range(_LAYERS)]
        token_ids = tokenizer.encode(topics["compound"], truncation=True, max_length=tokens)
        keep = lambda module, args, output: outputs.append(output[0, -_QUERIES:])  # noqa: E731
        hooks = [adapter.attentions[n].q_proj.register_forward_hook(keep) for n in layers]
        with apply(model):
            cache = prefill(model, token_ids)
        for hook in hooks:
            hook.remove()
        keys, values = (
            torch.cat([getattr(cache.layers[n], term) for n in layers]).cpu() for term in ("keys", "values")
        )
        plain = torch.stack(outputs).unflatten(-1, (-1, keys.shape[-1])).transpose(1, 2).cpu()
        queries = rotate(plain, torch.arange(len(token_ids))[-_QUERIES:], rotation := adapter.rotation(0))
        return cls(queries.half(), keys.half(), values.half(), rotation.frequencies.float().cpu())

    def save(self, path: Path) -> None:
        save_artifact(path, _RecordingHeader(), vars(self), overwrite=False)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**load_artifact(path, _RecordingHeader)[1])
