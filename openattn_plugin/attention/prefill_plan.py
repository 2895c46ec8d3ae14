"""How a step that reads a prompt attends: sparsely, densely by sequence, or with the model's own attention."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from openattn_plugin.kv_cache.state import CacheState
from openattn_plugin.prefill.attention import Span, find_spans
from openattn_plugin.prefill.selection import DENSE_TOKENS
from sparseattn_core.backends import Backend, choose_backend
from sparseattn_core.errors import InputError
from sparseattn_core.schema import require_share

Prefill = Literal["auto", "dense", "sparse"]
_LEAST_AUTOMATIC_LEN, _LEAST_AUTOMATIC_NEW = 24_576, 1024  # From here on sparse is faster. See docs/benchmarks.md.
_LEAST_BY_SEQUENCE = 2048  # Shorter sequences take less time together, under a mask, than one by one.


class Prompt(NamedTuple):
    """What the integration knows of a step whose outputs are wanted for its last few tokens at most."""

    num_wanted: int  # 0 if only the keys and values are, as for an index.
    to_come: int  # The prompt's tokens that later steps will bring. It is negative if a draft follows the prompt.
    like: Tensor  # It has the layers' device and dtype, and the widest head's size as its last axis.
    may_unhide: bool  # In a user's own loop, a later mask may show the tokens that this one hides.


class PrefillPlan(NamedTuple):
    spans: list[Span]
    is_sparse: bool
    density: float | None
    backend: Backend


@dataclass(frozen=True)
class PrefillOptions:
    mode: Prefill = "auto"
    density: float | None = None

    @classmethod
    def of(cls, mode: Prefill, density: float | None, is_exact: bool) -> "PrefillOptions":
        """`is_exact` is for a budget or a preset that promises a dense prefill unless a sparse one is asked for."""
        if mode not in get_args(Prefill):
            raise InputError(f"prefill must be one of {', '.join(get_args(Prefill))}, not {mode!r}.")
        mode = "dense" if mode == "auto" and is_exact else mode
        if density is not None:
            require_share("prefill_density", density)
            if mode == "dense":
                raise InputError("prefill_density is given, but this prefill is dense. Add prefill='sparse'.")
        return cls(mode, density)

    def plan(self, state: CacheState, num_new: int, prompt: Prompt | None, backend: Backend) -> PrefillPlan | None:
        """None for the model's own attention. `state` has the new tokens."""
        history = state.history
        if prompt is None or state.first_custom_mask is not None:
            return None
        dense_tokens = DENSE_TOKENS - prompt.to_come
        # A question's tokens stay dense, since the next question may keep some of them.
        is_sparse = self.mode != "dense" and state.document is None and num_new > max(dense_tokens, 0)
        if is_sparse and self.mode == "auto":
            is_long = (
                max(history.num_valid) + prompt.to_come >= _LEAST_AUTOMATIC_LEN and num_new >= _LEAST_AUTOMATIC_NEW
            )
            is_sparse = is_long and prompt.num_wanted > 0 and backend != "torch"
            is_sparse = is_sparse and choose_backend("auto", prompt.like)[0] == "triton"
        needs_mask = any(history.num_padding) or (prompt.like.is_cuda and history.length > num_new)
        if not (is_sparse or (needs_mask and history.length >= _LEAST_BY_SEQUENCE)):
            return None
        if prompt.to_come <= 0 < prompt.num_wanted and not history.valid_mask[:, -prompt.num_wanted :].all():
            return None  # Only the model's own attention has outputs for padding.
        if prompt.may_unhide and (history.valid_mask[:, :-1] & ~history.valid_mask[:, 1:]).any():
            return None
        spans = find_spans(history.valid_mask, num_new, dense_tokens)
        return PrefillPlan(spans, is_sparse, self.density, backend)
