"""Running a model with calibrated masks."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sinksparse_plugin.adapters import adapted_transformers
from sinksparse_plugin.adapters.base import Call, format_grid
from sinksparse_plugin.handlers import Attender, exact_tokens
from sinksparse_plugin.kernels.block_mask import BlockMask
from sinksparse_plugin.masks import Masks
from sinksparse_plugin.ops.attention import attend_projections
from sinksparse_plugin.ops.blocks import block_obstacle, count_blocks
from sinksparse_plugin.ops.projections import Projections
from sinksparse_plugin.options import DenseSteps, Options
from sinksparse_plugin.processors import make_processors
from sinksparse_plugin.report import Report, Tally
from sinksparse_plugin.settings import Settings
from sparseattn_core.backends import choose_backend
from sparseattn_core.errors import MismatchError
from sparseattn_core.recipes import given


class SparseHandler(Attender):
    def __init__(
        self, target: Any, transformer: str, masks: Masks, options: Options, tally: Tally, dense_steps: DenseSteps
    ) -> None:
        model, adapter = adapted_transformers(target)[transformer]
        self._masks, self._backend, self._tally = masks, options.backend, tally
        self._settings = Settings.parse(masks.settings.model_dump() | given(int8_qk=options.int8_qk), "Settings")
        self._dense_steps = dense_steps
        self.dense_layers = options.dense_layers_among(len(adapter.layers(model)))
        self._set_of_grid = {s.grid: n for n, s in enumerate(masks.header.sets) if s.transformer == transformer}
        self._on_device: dict[tuple[int, int, int, int | None], BlockMask] = {}

    def reason_for_dense(self, call: Call) -> str | None:
        if call.grid not in self._set_of_grid:
            known = ", ".join(map(format_grid, self._set_of_grid)) or "another transformer of the pipeline"
            reason = f"the token grid is {format_grid(call.grid)}, and the masks are for {known}"
            if reason not in self._tally.dense_calls:
                command = "`sinksparse calibrate --add` with this size as --height, --width and --frames"
                warnings.warn(f"Sink-Sparse runs dense: {reason}. Make masks for it by {command}.", stacklevel=1)
            return reason
        if asked := self._dense_steps.reason_for_dense(call.noise_level):
            return asked
        return "there are no masks for this noise level" if self._phase(call) is None else None

    def note_dense(self, reason: str) -> None:
        self._tally.dense_calls[reason] += 1

    def attend(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: slice) -> Tensor:
        mask_set, phase, settings, v = self._set_of_grid[call.grid], self._phase(call), self._settings, projections.v
        assert phase is not None
        tensors = [x for x in projections[2:] + projections[:2] if isinstance(x, Tensor)]
        backend, reason = choose_backend(self._backend, *tensors, obstacle=block_obstacle(settings.block_size))
        mask, exact = self._mask(mask_set, phase, layer, heads, v.device), exact_tokens(call, projections)
        blocks = mask.bits.shape[2]
        masked_share = (blocks / (blocks + count_blocks(exact, settings.block_size))) ** 2
        self._tally.sparse_density_sum += 1 - masked_share * (1 - self._masks.layer_densities[mask_set][phase][layer])
        self._tally.sparse_calls[backend, reason] += 1
        key_mask = None if key_mask is None else key_mask[:, v.shape[1] - exact :]  # Only a caption is ever padded.
        order = settings.token_order(call.grid, v)
        return attend_projections(projections, order, mask, settings, exact, key_mask, backend)

    def _phase(self, call: Call) -> int | None:
        return self._masks.header.sets[self._set_of_grid[call.grid]].phase_at(call.noise_level)

    def _mask(self, mask_set: int, phase: int, layer: int, heads: slice, device: torch.device) -> BlockMask:
        """A layer's masks follow its activations, wherever offloading or `.to()` has put them."""
        key = mask_set, phase, layer, heads.stop
        if key not in self._on_device or self._on_device[key].bits.device != device:
            self._on_device[key] = BlockMask(self._masks.bits[mask_set][phase, layer, None, heads].to(device))
        return self._on_device[key]


def sparse_handlers(target: Any, masks: Masks, options: Options, tally: Tally) -> Callable[[str], SparseHandler]:
    """By a transformer's name. Two experts count their steps together."""
    return partial(
        SparseHandler, target, masks=masks, options=options, tally=tally, dense_steps=DenseSteps(target, options)
    )


class Processors(dict[str, Any]):
    """A dict for `set_attn_processor` that can also say what its processors have run."""

    def __init__(self, processors: dict[str, Any], tally: Tally) -> None:
        super().__init__(processors)
        self.tally = tally

    def report(self) -> Report:
        return self.tally.report()


def load_processors(target: Any, masks: Masks | str | Path, **options: Any) -> Processors:
    """Processors for `target.set_attn_processor`.

    Args:
        target: A Wan or Z-Image pipeline, or its bare transformer.
        masks: A `Masks`, a path, or `hf://owner/repo/file`.
        options: See `Options`.
    """
    parsed, transformers, tally = Options.parse(options, "The options"), adapted_transformers(target), Tally()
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
        found, own = adapter.fingerprint(model), loaded.header.fingerprints[name]
        own.require_same(found, loaded.source, None if parsed.allow_other_weights else remedy)
    return Processors(make_processors(target, sparse_handlers(target, loaded, parsed, tally)), tally)
