"""Running a transformer's layers with blocks that are selected at run time."""

from collections.abc import Callable

from torch import Tensor

from sinksparse_plugin.attention.break_even import SizeRule, reason_not_to_select
from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Attender, Heads, exact_tokens
from sinksparse_plugin.attention.layer import prepare_projections
from sinksparse_plugin.attention.options import Options
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.attention.report import Stats
from sinksparse_plugin.selection.attention import BLOCK_SIZE, DEFAULT_DENSITY, attend_selected, selection_pattern
from sparseattn_core.backends import Backend, choose_backend
from sparseattn_core.block_sparse.auto_precision import with_precision_chosen
from sparseattn_core.block_sparse.blocks import count_blocks, needs_gradients, unsupported_block_reason
from sparseattn_core.block_sparse.pattern import Pattern

_MOST_KEYS_FOR_A_QUERY = 4  # Selecting costs as much as if there were as many queries as keys.


class SelectingHandler(Attender):
    def __init__(
        self,
        num_layers: int,
        options: Options,
        stats: Stats,
        reason_for_dense_step: Callable[[float | None], str | None],
    ) -> None:
        """`reason_for_dense_step` is asked with each call's noise level."""
        self._options, self._stats, self._reason_for_dense_step = options, stats, reason_for_dense_step
        self._pattern = selection_pattern(options.block_size or BLOCK_SIZE, **options.rounding())
        self.dense_layers = options.dense_layers_among(num_layers)
        self.needs_noise_level = bool(options.dense_first_steps or options.dense_last_steps)
        self.size_rule = SizeRule(self._pattern.block_size, options.backend, has_density=options.density is not None)

    def reason_for_dense(self, call: Call) -> str | None:
        reason = self._reason_for_dense_step(call.noise_level)
        return reason or ("the density is 1" if self._options.density == 1 else None)

    def _choose_backend(self, *tensors: Tensor) -> tuple[Backend, str | None]:
        reason = unsupported_block_reason(self._pattern.block_size)
        return choose_backend(self._options.backend, *tensors, unsupported_reason=reason)

    def _choose_precision(self, pattern: Pattern, like: Tensor, backend: Backend, density: float) -> Pattern:
        """For a sparse call, which it counts."""
        chosen = with_precision_chosen(pattern, like, backend, density)
        self._stats.eight_bit_calls += chosen.rounds_keys
        return chosen

    def note_dense(self, reason: str) -> None:
        self._stats.count_dense(reason)

    def attend(
        self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: Heads
    ) -> Tensor | str:
        return self._select(call, projections, key_mask, heads, self._options.density)

    def _select(
        self, call: Call, projections: Projections, key_mask: Tensor | None, heads: Heads, density: float | None
    ) -> Tensor | str:
        (_, num_queries, num_heads, head_dim), v = projections.q.shape, projections.v
        num_tokens = num_queries - exact_tokens(call, projections)
        rule = SizeRule(self._pattern.block_size, self._options.backend, has_density=density is not None)
        attention = v.device, v.dtype, heads.total or num_heads, head_dim, needs_gradients(*projections.tensors)
        if reason := reason_not_to_select(rule, num_tokens, *attention):
            return reason
        if call.side_lengths & {num_queries, v.shape[1]}:  # There is little to gain, and every token depends on these.
            return "the layer's queries or keys are those of the text or the audio alone"
        if v.shape[1] > _MOST_KEYS_FOR_A_QUERY * num_queries:
            return f"there are over {_MOST_KEYS_FOR_A_QUERY} times as many keys as queries"
        density, blocks = density or DEFAULT_DENSITY, count_blocks(num_tokens, self._pattern.block_size)
        backend, exact, key_mask = self._begin_sparse(call, projections, key_mask, max(density, 1 / blocks))
        self._stats.selected_calls += 1
        pattern = self._choose_precision(self._pattern, v, backend, density)
        q, k, v = prepare_projections(projections, backend)[0][:3]
        check = self._stats.start_check(q, k, v, exact, key_mask)
        overwrites = projections.is_disposable and backend == "triton"
        out = attend_selected(q, k, v, density, pattern, exact, key_mask, backend, None, heads.gather, overwrites)
        self._stats.finish_check(check, out)
        return out

    def _begin_sparse(
        self, call: Call, projections: Projections, key_mask: Tensor | None, density: float
    ) -> tuple[Backend, int, Tensor | None]:
        """Count a sparse call. It gives the back end, the number of exact tokens, and the key mask that is needed."""
        v, exact = projections.v, exact_tokens(call, projections)
        backend, reason = self._choose_backend(v, *projections.tensors)
        blocks, exact_blocks = (count_blocks(n, self._pattern.block_size) for n in (v.shape[1] - exact, exact))
        self._stats.sparse_density_sum += 1 - (blocks / (blocks + exact_blocks)) ** 2 * (1 - density)
        self._stats.count_sparse(backend, reason)
        if call.grid and key_mask is not None:  # The grid has no padding.
            key_mask = key_mask[:, -exact:] if exact else None
        return backend, exact, key_mask
