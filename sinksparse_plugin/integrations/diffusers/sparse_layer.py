"""Routing one attention layer's call: to the old processor alone, or to the handler by an adapter or interception."""

import math
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sinksparse_plugin.attention.break_even import LEAST_TOKENS, SLOWER, SizeRule, reason_not_to_select
from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Attender, Handler, Heads, Watcher
from sinksparse_plugin.attention.padding import Padding, padding_of
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.integrations.diffusers import compiling
from sinksparse_plugin.integrations.diffusers.adapters.base import Adapter, project_out
from sinksparse_plugin.integrations.diffusers.interception import (
    Interception,
    TakeOver,
    is_attention_hooked,
)
from sinksparse_plugin.integrations.diffusers.parallel import Exchange
from sinksparse_plugin.integrations.diffusers.tracking import CallTracker, DenseNote
from sparseattn_core.block_sparse.blocks import needs_gradients
from sparseattn_core.errors import UnsupportedError
from sparseattn_core.precision import product_dtype
from sparseattn_core.tickets import issue_ticket

_PAIRWISE = "the attention mask does more than hide padding"


class Shared:
    """What the layers of one transformer share. Only they refer to it, so the hooks go when they do."""

    def __init__(self, adapter: Adapter | None, handler: Handler) -> None:
        self.tracker, self.handler = CallTracker(adapter, handler), handler
        self.is_retired = False
        weakref.finalize(self, self.tracker.detach)


class SparseLayer:
    """`stock` is the user's processor, whichever that is. `replaced` may be one of ours from an earlier `apply`."""

    def __init__(self, shared: Shared, number: int, replaced: Any, stock: Any) -> None:
        self.shared, self.number, self.replaced, self.stock = shared, number, replaced, stock
        self._is_dense = number in shared.handler.dense_layers  # A compiled block must not read the layer's number.
        adapter = shared.tracker.adapter
        self._stock_method = type(stock).__call__ if adapter and adapter.is_stock(stock) else None
        self._ticket, self._note = issue_ticket(self), DenseNote()
        self._last_mask_was_padding = False
        shared.tracker.notes.append(self._note)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy needs a ticket of its own."""
        vars(self).update(state, _ticket=issue_ticket(self))

    @property
    def _fuses(self) -> bool:
        """Whether the adapter can stand in for the processor, whose method may have been replaced since `apply`."""
        return type(self.stock).__call__ is self._stock_method

    def __call__(self, attn: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (current := self.shared.tracker.current).is_small:
            current.small_calls += 1  # At such sizes every microsecond here shows.
            return self.stock(attn, *args, **kwargs)
        sequences = [
            x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim > 2 and not x.is_complex()
        ]
        is_cross = (
            len(sequences) > 1 and sequences[1] is not sequences[0] and getattr(attn, "is_cross_attention", False)
        )
        if is_cross or self.shared.is_retired:  # A retired layer may live on where the user has put its processor.
            return self.stock(attn, *args, **kwargs)
        if (reason := self._reason_for_stock(attn, sequences)) is not None:
            self._note_dense(reason)
            return self.stock(attn, *args, **kwargs)
        if isinstance(self.shared.handler, Watcher):
            return self._watch(attn, args, kwargs)
        if (projected := self._project(attn, args, kwargs)) is not None:
            return project_out(attn, self._attend_or_dense(*projected).flatten(2))
        take_over = self._attend_or_dense if torch.compiler.is_compiling() else self.attend
        return self._intercept(take_over, attn, args, kwargs)

    def _project(self, attn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Projections, Any] | None:
        adapter = self.shared.tracker.adapter
        return adapter.project(attn, *args, **kwargs) if adapter is not None and self._fuses else None

    def _intercept(self, take_over: TakeOver, attn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        interception = Interception(take_over, self._note_dense)
        with interception:
            output = self.stock(attn, *args, **kwargs)
        if not interception.saw_attention:
            self._note_dense("the layer's processor doesn't call scaled_dot_product_attention")
        return output

    def _reason_for_stock(self, attn: Any, sequences: list[Tensor]) -> str | None:
        """None to try sparse attention. Otherwise the layer's reason not to, or "" if the tracker has the call's."""
        current, rule = self.shared.tracker.current, self.shared.handler.size_rule
        if current.is_dense:
            return ""
        if self._is_dense:
            return "the layer was asked to be dense"
        if rule is not None and sequences and sequences[0].ndim == 3:
            # Intercepting would slow a small layer down, so its size is estimated first. The handler checks it again.
            num_tokens = sum([x.shape[1] for x in sequences if x.ndim == 3]) * current.num_processes
            if num_tokens < LEAST_TOKENS and not rule.has_density:
                return SLOWER
            if reason := self._reason_not_to_select(rule, num_tokens, attn, sequences[0]):
                return reason
        return "a hook changes the layer's attention" if is_attention_hooked() else None

    def _reason_not_to_select(self, rule: SizeRule, num_tokens: int, attn: Any, states: Tensor) -> str | None:
        if self._fuses:
            num_heads, head_dim = attn.heads, attn.inner_dim // attn.heads
        else:  # Only the processor knows the heads' size, so take one that has kernels.
            num_heads, head_dim = max(states.shape[2] // 128, 1), 128
        is_tracked = not rule.has_density and torch.is_grad_enabled() and needs_gradients(states, *attn.parameters())
        dtype = product_dtype(states.device, states.dtype)
        return reason_not_to_select(rule, num_tokens, states.device, dtype, num_heads, head_dim, is_tracked)

    def _note_dense(self, reason: str) -> None:
        if torch.compiler.is_compiling():
            self._note.reason = reason
        else:
            self.shared.tracker.count_dense(reason)

    def _attend_or_dense(self, projections: Projections, attn_mask: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling() and not needs_gradients(*projections.tensors):
            return compiling.attend_layer(self._ticket, attn_mask, projections)
        return self.attend_or_dense(projections, attn_mask)

    @torch.compiler.disable
    def attend_or_dense(self, projections: Projections, attn_mask: Tensor | None) -> Tensor:
        """For where it is too late to leave the attention to the processor."""
        if (out := self.attend(projections, attn_mask)) is not None:
            return out
        return F.scaled_dot_product_attention(*projections.prepared(None), attn_mask).transpose(1, 2)

    @torch.compiler.disable
    def attend(self, projections: Projections, attn_mask: Tensor | None) -> Tensor | None:
        """The handler's output, or None if the layer must be dense."""
        handler, group = self.shared.handler, self.shared.tracker.current.group
        assert isinstance(handler, Attender)
        # Waiting for the check would leave the GPU idle. So if the last mask was padding, attention is queued first.
        padding = padding_of(attn_mask, *projections.k.shape[:2])
        if not self._last_mask_was_padding and not self._only_hides_padding(padding):
            return None
        call, heads, exchange = self.shared.tracker.current.call, Heads(), None
        assert isinstance(call, Call)
        if group is None:
            call = self._checked_call(call, projections, attn_mask)
        elif projections.cos is None:  # diffusers has already traded tokens for heads.
            call = Call(None, call.noise_level, "the layer's own processor runs under context parallelism")
            heads = Heads(total=projections.q.shape[2] * group.size())
        else:
            exchange = Exchange(group, math.prod(call.grid or ()), projections.v.shape[2])
            heads = Heads(exchange.local_heads, exchange.gather_scores, exchange.heads)
            projections = exchange.gather_tokens(projections)
        out = handler.attend(self.number, call, projections, padding.key_mask, heads)
        if isinstance(out, str):
            self.shared.tracker.count_dense(out)
            if exchange is None:
                return None
            out = F.scaled_dot_product_attention(*projections.prepared(None)).transpose(1, 2)
        if not self._only_hides_padding(padding):
            return None
        out = padding.without_hidden_queries(out)
        return out if exchange is None else exchange.gather_heads(out)

    def _only_hides_padding(self, padding: Padding) -> bool:
        is_padding = padding.is_whole_mask()
        self._last_mask_was_padding = is_padding and padding.query_mask is not None
        if not is_padding:
            self.shared.tracker.count_dense(_PAIRWISE)
        return is_padding

    def _checked_call(self, call: Call, projections: Projections, attn_mask: Tensor | None) -> Call:
        """Without its grid, if a processor or a subclass has made the layer's tokens differ from it."""
        adapter, num_keys = self.shared.tracker.adapter, projections.k.shape[1]
        if adapter is None or call.grid is None:
            return call
        if adapter.pads_captions:
            is_usual = num_keys >= math.prod(call.grid)
        else:
            is_usual = num_keys == math.prod(call.grid) and attn_mask is None
        if is_usual and num_keys == projections.q.shape[1]:
            return call
        return Call(None, call.noise_level, "the layer has a mask of its own, or other tokens than the grid's")

    def _watch(self, attn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        handler, tracker = self.shared.handler, self.shared.tracker
        assert isinstance(handler, Watcher)
        assert isinstance(tracker.current.call, Call)
        if tracker.current.group is not None:
            raise UnsupportedError("Calibration can't run under context parallelism. Spread its prompts instead.")
        with torch.no_grad():
            projected = self._project(attn, args, kwargs)
        seen = [] if projected is None else [projected]
        output = (
            self.stock(attn, *args, **kwargs)
            if seen
            else self._intercept(lambda *x: seen.append(x), attn, args, kwargs)
        )
        for projections, attn_mask in seen:
            call, padding = (
                self._checked_call(tracker.current.call, projections, attn_mask),
                padding_of(attn_mask, *projections.k.shape[:2]),
            )
            if not padding.is_whole_mask() or call.grid is None:
                tracker.count_dense(call.gridless_reason or _PAIRWISE)
                continue
            with torch.no_grad():
                handler.watch(self.number, call, projections, padding.key_mask, output)
        return output
