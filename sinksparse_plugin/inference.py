"""Running a model with calibrated masks."""

import warnings
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from sinksparse_plugin.adapters import adapted_transformers
from sinksparse_plugin.adapters.base import Grid, format_grid
from sinksparse_plugin.masks import Masks
from sinksparse_plugin.ops.attention import attend
from sinksparse_plugin.ops.blocks import block_obstacle, count_blocks
from sinksparse_plugin.processors import Handler, LayerInput, Swap, make_processors
from sinksparse_plugin.report import Report, Tally
from sparseattn_core.backends import Backend, choose_backend, require_backend
from sparseattn_core.errors import MismatchError


class _SparseHandler(Handler):
    def __init__(self, masks: Masks, transformer: str, backend: Backend, tally: Tally) -> None:
        self._masks = masks
        self._backend = backend
        self._tally = tally
        self._set_of_grid = {s.grid: n for n, s in enumerate(masks.header.sets) if s.transformer == transformer}
        self._device_bits: dict[tuple[int, int], Tensor] = {}

    def note_dense(self, reason: str) -> None:
        self._tally.dense_calls[reason] += 1

    def attend(self, layer: int, inputs: LayerInput) -> Tensor | None:
        grid, noise_level = inputs.call
        if (mask_set := self._set_of_grid.get(grid)) is None:
            self._note_other_grid(grid)
            return None
        if (phase := self._masks.header.sets[mask_set].phase_at(noise_level)) is None:
            self.note_dense("there are no masks for this noise level")
            return None
        settings, exact = self._masks.settings, inputs.exact_tokens
        q, k, v = inputs.project(settings)
        backend, reason = choose_backend(self._backend, q, k, v, obstacle=block_obstacle(settings.block_size))
        bits = self._bits(mask_set, layer, q.device)[phase, None]
        # Only a caption is ever padded. Saying so spares the kernel's main loop the masking.
        key_mask = None if inputs.key_mask is None else inputs.key_mask[:, q.shape[2] - exact :]
        out = attend(q, k, v, bits, settings, exact, key_mask, backend, inputs.order(settings))

        masked_share = (bits.shape[2] / (bits.shape[2] + count_blocks(exact, settings.block_size))) ** 2
        self._tally.sparse_density_sum += 1 - masked_share * (1 - self._masks.layer_densities[mask_set][phase][layer])
        self._tally.sparse_calls[backend, reason] += 1
        del q, k, v
        return inputs.finish(out)

    def _bits(self, mask_set: int, layer: int, device: torch.device) -> Tensor:
        """A layer's masks follow its activations, wherever offloading or `.to()` has put them."""
        bits = self._device_bits.get((mask_set, layer), self._masks.bits[mask_set][:, layer]).to(device)
        self._device_bits[mask_set, layer] = bits
        return bits

    def _note_other_grid(self, grid: Grid) -> None:
        known = ", ".join(map(format_grid, self._set_of_grid)) or "another transformer of the pipeline"
        reason = f"the token grid is {format_grid(grid)}, and the masks are for {known}"
        if reason not in self._tally.dense_calls:
            command = "`sinksparse calibrate` with this size as --height, --width and --frames"
            warnings.warn(f"Sink-Sparse runs dense: {reason}. Make masks for it by {command}.", stacklevel=1)
        self.note_dense(reason)


class Processors(dict[str, Any]):
    """A dict for `set_attn_processor` that can also say what its processors have run."""

    def __init__(self, processors: dict[str, Any], tally: Tally) -> None:
        super().__init__(processors)
        self.tally = tally

    def report(self) -> Report:
        return self.tally.report()


def load_processors(
    target: Any, masks: Masks | str | Path, *, backend: Backend = "auto", allow_other_weights: bool = False
) -> Processors:
    """Processors for `target.set_attn_processor`.

    Args:
        target: A Wan or Z-Image pipeline, or its bare transformer.
        masks: A `Masks`, a path, or `hf://owner/repo/file`.
        backend: "auto" takes the Triton kernels wherever they can run. "triton" raises where they can't.
        allow_other_weights: Accept masks from another checkpoint of the same architecture, such as a fine-tune's base.
    """
    require_backend(backend)
    transformers = adapted_transformers(target)
    loaded = masks if isinstance(masks, Masks) else Masks.load(masks)
    shared_names = transformers.keys() & loaded.header.fingerprints.keys()
    if not shared_names:
        made_for = " and ".join(loaded.header.fingerprints)
        raise MismatchError(f"{loaded.source} was made for a pipeline's {made_for}. Give that pipeline.")
    remedy = "Calibrate this one, or pass allow_other_weights=True (--allow-other-weights) to use it all the same."
    for name in shared_names:
        model, adapter = transformers[name]
        found = adapter.fingerprint(model)
        loaded.header.fingerprints[name].require_same(found, loaded.source, None if allow_other_weights else remedy)
    tally = Tally()
    return Processors(make_processors(target, lambda name: _SparseHandler(loaded, name, backend, tally)), tally)


class Run:
    """Sparse attention that is switched on until `remove()`, or the end of a `with` block."""

    def __init__(self, target: Any, processors: Processors) -> None:
        self._tally = processors.tally
        self._swap = Swap(target, processors)

    def report(self) -> Report:
        return self._tally.report()

    def remove(self) -> None:
        self._swap.undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def apply(
    target: Any, masks: Masks | str | Path, *, backend: Backend = "auto", allow_other_weights: bool = False
) -> Run:
    """Switch sparse attention on. The arguments are those of `load_processors`."""
    return Run(target, load_processors(target, masks, backend=backend, allow_other_weights=allow_other_weights))
