"""Running a model with calibrated masks."""

import warnings
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from sinksparse_plugin.adapters import adapted_transformers
from sinksparse_plugin.adapters.base import Call, format_grid
from sinksparse_plugin.handlers import Attender, exact_tokens
from sinksparse_plugin.masks import Masks
from sinksparse_plugin.ops.attention import attend_projections
from sinksparse_plugin.ops.block_mask import BlockMask
from sinksparse_plugin.ops.blocks import block_obstacle, count_blocks
from sinksparse_plugin.ops.projections import Projections
from sinksparse_plugin.processors import Swap, make_processors
from sinksparse_plugin.report import Report, Tally
from sinksparse_plugin.settings import Settings
from sparseattn_core.backends import Backend, choose_backend, require_backend
from sparseattn_core.errors import MismatchError
from sparseattn_core.recipes import given


class _SparseHandler(Attender):
    def __init__(self, masks: Masks, settings: Settings, transformer: str, backend: Backend, tally: Tally) -> None:
        self._masks, self._settings, self._backend, self._tally = masks, settings, backend, tally
        self._set_of_grid = {s.grid: n for n, s in enumerate(masks.header.sets) if s.transformer == transformer}
        self._on_device: dict[tuple[int, int, int], BlockMask] = {}

    def reason_for_dense(self, call: Call) -> str | None:
        if call.grid not in self._set_of_grid:
            known = ", ".join(map(format_grid, self._set_of_grid)) or "another transformer of the pipeline"
            reason = f"the token grid is {format_grid(call.grid)}, and the masks are for {known}"
            if reason not in self._tally.dense_calls:
                command = "`sinksparse calibrate` with this size as --height, --width and --frames"
                warnings.warn(f"Sink-Sparse runs dense: {reason}. Make masks for it by {command}.", stacklevel=1)
            return reason
        return "there are no masks for this noise level" if self._phase(call) is None else None

    def note_dense(self, reason: str) -> None:
        self._tally.dense_calls[reason] += 1

    def attend(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None) -> Tensor:
        mask_set, phase, settings, v = self._set_of_grid[call.grid], self._phase(call), self._settings, projections.v
        assert phase is not None
        tensors = [x for x in projections[2:] + projections[:2] if isinstance(x, Tensor)]
        backend, reason = choose_backend(self._backend, *tensors, obstacle=block_obstacle(settings.block_size))
        mask, exact = self._mask(mask_set, phase, layer, v.device), exact_tokens(call, projections)
        blocks = mask.bits.shape[2]
        masked_share = (blocks / (blocks + count_blocks(exact, settings.block_size))) ** 2
        self._tally.sparse_density_sum += 1 - masked_share * (1 - self._masks.layer_densities[mask_set][phase][layer])
        self._tally.sparse_calls[backend, reason] += 1
        key_mask = None if key_mask is None else key_mask[:, v.shape[1] - exact :]  # Only a caption is ever padded.
        order = settings.token_order(call.grid, v)
        return attend_projections(projections, order, mask, settings, exact, key_mask, backend)

    def _phase(self, call: Call) -> int | None:
        return self._masks.header.sets[self._set_of_grid[call.grid]].phase_at(call.noise_level)

    def _mask(self, mask_set: int, phase: int, layer: int, device: torch.device) -> BlockMask:
        """A layer's masks follow its activations, wherever offloading or `.to()` has put them."""
        key = mask_set, phase, layer
        if key not in self._on_device or self._on_device[key].bits.device != device:
            self._on_device[key] = BlockMask(self._masks.bits[mask_set][phase, layer, None].to(device))
        return self._on_device[key]


class Processors(dict[str, Any]):
    """A dict for `set_attn_processor` that can also say what its processors have run."""

    def __init__(self, processors: dict[str, Any], tally: Tally) -> None:
        super().__init__(processors)
        self.tally = tally

    def report(self) -> Report:
        return self.tally.report()


def load_processors(
    target: Any,
    masks: Masks | str | Path,
    *,
    backend: Backend = "auto",
    int8_qk: bool | None = None,
    allow_other_weights: bool = False,
) -> Processors:
    """Processors for `target.set_attn_processor`.

    Args:
        target: A Wan or Z-Image pipeline, or its bare transformer.
        masks: A `Masks`, a path, or `hf://owner/repo/file`.
        backend: "auto" takes the Triton kernels wherever they can run. "triton" raises where they can't.
        int8_qk: Whether queries and keys are multiplied in 8 bits. With None, as the masks' settings say.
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
    tally, settings = Tally(), Settings.parse(loaded.settings.model_dump() | given(int8_qk=int8_qk), "Settings")
    return Processors(
        make_processors(target, lambda name: _SparseHandler(loaded, settings, name, backend, tally)), tally
    )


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
    target: Any,
    masks: Masks | str | Path,
    *,
    backend: Backend = "auto",
    int8_qk: bool | None = None,
    allow_other_weights: bool = False,
) -> Run:
    """Switch sparse attention on. The arguments are those of `load_processors`."""
    return Run(
        target,
        load_processors(target, masks, backend=backend, int8_qk=int8_qk, allow_other_weights=allow_other_weights),
    )
