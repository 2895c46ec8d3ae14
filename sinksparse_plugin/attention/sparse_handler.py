"""Running a transformer's layers with calibrated masks."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from sinksparse_plugin.attention.call import Call, format_grid
from sinksparse_plugin.attention.handlers import Attender, exact_tokens
from sinksparse_plugin.attention.layer import attend_projections
from sinksparse_plugin.attention.options import Options
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.attention.report import Stats
from sinksparse_plugin.masks.calibrated import Masks
from sinksparse_plugin.settings import Settings
from sparseattn_core.backends import choose_backend
from sparseattn_core.block_sparse.block_mask import BlockMask
from sparseattn_core.block_sparse.blocks import count_blocks, unsupported_block_reason
from sparseattn_core.recipes import given


class SparseHandler(Attender):
    def __init__(
        self,
        transformer: str,
        num_layers: int,
        masks: Masks,
        options: Options,
        stats: Stats,
        reason_for_dense_step: Callable[[float], str | None],
    ) -> None:
        """`reason_for_dense_step` is asked with each call's noise level."""
        self._masks, self._backend, self._stats = masks, options.backend, stats
        self._settings = Settings.parse(masks.settings.model_dump() | given(int8_qk=options.int8_qk), "Settings")
        self._reason_for_dense_step = reason_for_dense_step
        self.dense_layers = options.dense_layers_among(num_layers)
        self._set_of_grid = {s.grid: n for n, s in enumerate(masks.header.sets) if s.transformer == transformer}
        self._on_device: dict[tuple[int, int, int, int | None], BlockMask] = {}

    def reason_for_dense(self, call: Call) -> str | None:
        if call.grid not in self._set_of_grid:
            known = ", ".join(map(format_grid, self._set_of_grid)) or "another transformer of the pipeline"
            reason = f"the token grid is {format_grid(call.grid)}, and the masks are for {known}"
            if not self._stats.has_dense(reason):
                command = "`sinksparse calibrate --add` with this size as --height, --width and --frames"
                warnings.warn(f"Sink-Sparse runs dense: {reason}. Make masks for it by {command}.", stacklevel=1)
            return reason
        if asked := self._reason_for_dense_step(call.noise_level):
            return asked
        return "there are no masks for this noise level" if self._phase(call) is None else None

    def note_dense(self, reason: str) -> None:
        self._stats.count_dense(reason)

    def attend(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: slice) -> Tensor:
        mask_set, phase, settings, v = self._set_of_grid[call.grid], self._phase(call), self._settings, projections.v
        assert phase is not None
        tensors = [x for x in (v, *projections) if isinstance(x, Tensor)]  # The first one's dtype decides.
        backend, reason = choose_backend(
            self._backend, *tensors, unsupported_reason=unsupported_block_reason(settings.block_size)
        )
        mask, exact = self._mask(mask_set, phase, layer, heads, v.device), exact_tokens(call, projections)
        blocks = mask.bits.shape[2]
        masked_share = (blocks / (blocks + count_blocks(exact, settings.block_size))) ** 2
        self._stats.sparse_density_sum += 1 - masked_share * (1 - self._masks.layer_densities[mask_set][phase][layer])
        self._stats.count_sparse(backend, reason)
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
