"""Processors that run a pipeline or a transformer sparsely."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from sinksparse_plugin.attention.masks_handler import MasksHandler
from sinksparse_plugin.attention.options import Options
from sinksparse_plugin.attention.report import Report, Stats
from sinksparse_plugin.attention.selecting_handler import SelectingHandler
from sinksparse_plugin.integrations.diffusers.adapters import adapted_transformers
from sinksparse_plugin.integrations.diffusers.dense_steps import DenseSteps
from sinksparse_plugin.integrations.diffusers.processor_access import denoisers
from sinksparse_plugin.integrations.diffusers.processors import attention_layers, make_processors
from sinksparse_plugin.masks.calibrated import Masks
from sparseattn_core.errors import InputError, MismatchError
from sparseattn_core.recipes import given


class Processors(dict[str, Any]):
    """A dict for `set_attn_processor` that can also say what its processors have run."""

    def __init__(self, processors: dict[str, Any], stats: Stats, dense_steps: DenseSteps) -> None:
        super().__init__(processors)
        self._stats, self._dense_steps = stats, dense_steps

    def report(self) -> Report:
        return self._stats.report()

    def paused(self) -> AbstractContextManager[None]:
        """Inside it, this thread's calls run stock attention."""
        return self._dense_steps.paused()


def load_processors(target: Any, masks: Masks | str | Path | None = None, **options: Any) -> Processors:
    """Processors for `target.set_attn_processor`.

    Args:
        target: A pipeline, a modular pipeline or a bare transformer. With masks, it must be a Wan or a Z-Image.
        masks: A `Masks`, a path, or `hf://owner/repo/file`. With none, each call selects its own blocks.
        options: See `Options`.
    """
    parsed, stats = Options.parse(options, "The options"), Stats()
    if masks is None and parsed.preset == "paper":
        raise InputError("The paper preset needs masks. Make them with Calibration(pipe, preset='paper').")
    if masks is not None and (
        ignored := given(density=parsed.density, block_size=parsed.block_size, preset=parsed.preset)
    ):
        raise InputError(f"Masks have their own {next(iter(ignored))}. Leave it out, or leave the masks out.")
    loaded, dense_steps = None if masks is None else _masks_for(target, masks, parsed), DenseSteps(target, parsed)

    def handler_of(transformer: str) -> SelectingHandler:
        num_layers, reason_for_dense_step = (
            len(attention_layers(denoisers(target)[transformer])),
            dense_steps.reason_for_dense,
        )
        if loaded is None:
            return SelectingHandler(num_layers, parsed, stats, reason_for_dense_step)
        return MasksHandler(transformer, num_layers, loaded, parsed, stats, reason_for_dense_step)

    return Processors(make_processors(target, handler_of), stats, dense_steps)


def _masks_for(target: Any, masks: Masks | str | Path, options: Options) -> Masks:
    """Loaded, and checked against the model."""
    transformers, loaded = adapted_transformers(target), masks if isinstance(masks, Masks) else Masks.load(masks)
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
        made_with.require_same(found, loaded.source, None if options.allow_other_weights else remedy)
    return loaded
