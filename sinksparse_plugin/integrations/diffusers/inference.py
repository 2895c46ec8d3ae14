"""Processors that run a pipeline or a transformer with calibrated masks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sinksparse_plugin.attention.options import Options
from sinksparse_plugin.attention.report import Report, Stats
from sinksparse_plugin.attention.sparse_handler import SparseHandler
from sinksparse_plugin.integrations.diffusers.adapters import adapted_transformers
from sinksparse_plugin.integrations.diffusers.dense_steps import DenseSteps
from sinksparse_plugin.integrations.diffusers.processors import make_processors
from sinksparse_plugin.masks.calibrated import Masks
from sparseattn_core.errors import MismatchError


def sparse_handlers(target: Any, masks: Masks, options: Options, stats: Stats) -> Callable[[str], SparseHandler]:
    """By a transformer's name. Two experts count their steps together."""
    dense_steps = DenseSteps(target, options)

    def handler_of(transformer: str) -> SparseHandler:
        model, adapter = adapted_transformers(target)[transformer]
        return SparseHandler(
            transformer, len(adapter.layers(model)), masks, options, stats, dense_steps.reason_for_dense
        )

    return handler_of


class Processors(dict[str, Any]):
    """A dict for `set_attn_processor` that can also say what its processors have run."""

    def __init__(self, processors: dict[str, Any], stats: Stats) -> None:
        super().__init__(processors)
        self.stats = stats

    def report(self) -> Report:
        return self.stats.report()


def load_processors(target: Any, masks: Masks | str | Path, **options: Any) -> Processors:
    """Processors for `target.set_attn_processor`.

    Args:
        target: A Wan or Z-Image pipeline, or its bare transformer.
        masks: A `Masks`, a path, or `hf://owner/repo/file`.
        options: See `Options`.
    """
    parsed, transformers, stats = Options.parse(options, "The options"), adapted_transformers(target), Stats()
    loaded = masks if isinstance(masks, Masks) else Masks.load(masks)
    if isinstance(target, torch.nn.Module):
        model, adapter = transformers["transformer"]
        loaded = loaded.for_bare_transformer(adapter.fingerprint(model))
    shared_names = transformers.keys() & loaded.header.fingerprints.keys()
    if not shared_names:
        made_for = " and ".join(loaded.header.fingerprints)
        raise MismatchError(f"{loaded.source} was made for a pipeline's {made_for}. Give that pipeline.")
    remedy = "Calibrate this one, or pass allow_other_weights=True (--allow-other-weights) to use it all the same."
    for name in shared_names:
        model, adapter = transformers[name]
        found, made_with = adapter.fingerprint(model), loaded.header.fingerprints[name]
        made_with.require_same(found, loaded.source, None if parsed.allow_other_weights else remedy)
    return Processors(make_processors(target, sparse_handlers(target, loaded, parsed, stats)), stats)
