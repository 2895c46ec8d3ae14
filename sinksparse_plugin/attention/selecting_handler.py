"""Running a transformer's layers with blocks that are selected at run time."""

import math
from collections.abc import Callable

from torch import Tensor

from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Attender, Heads, exact_tokens
from sinksparse_plugin.attention.layer import prepare_projections
from sinksparse_plugin.attention.options import Options
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.attention.report import Stats
from sinksparse_plugin.selection.attention import DEFAULT_DENSITY, FEWEST_BLOCKS, attend_selected, selection_pattern
from sparseattn_core.backends import Backend, choose_backend
from sparseattn_core.block_sparse.blocks import count_blocks, unsupported_block_reason

# Where selecting starts to pay. docs/benchmarks.md has the measurements.
_LEAST_KERNEL_FLOPS = 3e12  # Of a sample's dense attention in a layer. Below it, launching may take as long.
_LEAST_CPU_TOKENS = 8192


class SelectingHandler(Attender):
    def __init__(
        self, num_layers: int, options: Options, stats: Stats, reason_for_dense_step: Callable[[float], str | None]
    ) -> None:
        """`reason_for_dense_step` is asked with each call's noise level."""
        self._options, self._stats, self._reason_for_dense_step = options, stats, reason_for_dense_step
        self._pattern = selection_pattern(options.block_size or 128, bool(options.int8_qk))
        self.dense_layers = options.dense_layers_among(num_layers)

    def reason_for_dense(self, call: Call) -> str | None:
        return self._reason_for_dense_step(call.noise_level) or self._reason_not_to_select(call, self._options.density)

    def _reason_not_to_select(self, call: Call, density: float | None) -> str | None:
        if density == 1:
            return "the density is 1"
        if count_blocks(math.prod(call.grid), self._pattern.block_size) < FEWEST_BLOCKS:
            return f"there are fewer than {FEWEST_BLOCKS} blocks"
        return None if density or self._is_faster(call) else "sparse would be slower here, and no density was given"

    def _is_faster(self, call: Call) -> bool:
        num_tokens, (_, num_heads, head_dim) = math.prod(call.grid), call.like.shape
        if self._choose_backend(call.like)[0] == "triton":
            return 4 * num_heads * head_dim * num_tokens**2 >= _LEAST_KERNEL_FLOPS
        return call.like.is_cpu and not call.like.requires_grad and num_tokens >= _LEAST_CPU_TOKENS

    def _choose_backend(self, *tensors: Tensor) -> tuple[Backend, str | None]:
        reason = unsupported_block_reason(self._pattern.block_size)
        return choose_backend(self._options.backend, *tensors, unsupported_reason=reason)

    def note_dense(self, reason: str) -> None:
        self._stats.count_dense(reason)

    def attend(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: Heads) -> Tensor:
        return self._select(call, projections, key_mask, heads, self._options.density or DEFAULT_DENSITY)

    def _select(
        self, call: Call, projections: Projections, key_mask: Tensor | None, heads: Heads, density: float
    ) -> Tensor:
        blocks = count_blocks(math.prod(call.grid), self._pattern.block_size)
        backend, exact, key_mask = self._begin_sparse(call, projections, key_mask, max(density, 1 / blocks))
        self._stats.selected_calls += 1
        q, k, v, _, _ = prepare_projections(projections, backend)
        out = attend_selected(q, k, v, density, self._pattern, exact, key_mask, backend, gather_heads=heads.gather)
        self._stats.sample_error(q, k, v, key_mask, out)
        return out

    def _begin_sparse(
        self, call: Call, projections: Projections, key_mask: Tensor | None, density: float
    ) -> tuple[Backend, int, Tensor | None]:
        """Count a sparse call. It gives the back end, the number of exact tokens, and their mask."""
        v, exact = projections.v, exact_tokens(call, projections)
        backend, reason = self._choose_backend(v, *(x for x in projections if isinstance(x, Tensor)))
        blocks, exact_blocks = (count_blocks(n, self._pattern.block_size) for n in (v.shape[1] - exact, exact))
        self._stats.sparse_density_sum += 1 - (blocks / (blocks + exact_blocks)) ** 2 * (1 - density)
        self._stats.count_sparse(backend, reason)
        return backend, exact, key_mask[:, -exact:] if exact and key_mask is not None else None  # A caption's padding.
