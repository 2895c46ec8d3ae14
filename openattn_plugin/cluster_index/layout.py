"""How one sequence's budget divides between clusters and the tokens that are read exactly."""

import math
from typing import Literal, NamedTuple

from openattn_plugin.kernels.constants import MILLION
from openattn_plugin.settings import Settings
from sparseattn_core.errors import InputError
from sparseattn_core.schema import require_share

_FEWEST_TOKENS = 16  # A smaller allowance has no room for the sink, the recent tokens and three clusters.
MAX_CLUSTERS = 256
MAX_SEGMENTS = 32  # Of those clusters, the two-level search keeps so many for tokens that come after the fit.
# For each search, the automatic budget allows so many tokens, or this share if that is more.
_AUTOMATIC = {"two_level": (1200, 0.015), "flat": (700, 0.03)}
# Of those, the two-level search reads only the tokens that have this much of some query's weight. So each head takes
# what its attention needs, at each step.
_AUTOMATIC_LEAST_WEIGHT = 1e-3

# A share of the tokens, or the automatic budget. Under None, steps stay dense where that is faster.
Budget = float | Literal["adaptive"] | None


class Layout(NamedTuple):
    """An index file stores these in this order."""

    millionths: int  # The budget.
    num_clusters: int  # Those that are fitted.
    top: int  # The flat search's best tokens. These, the recent tokens and the sink tokens are always read.
    recent: int
    sink: int
    fitted_len: int  # The number of valid tokens that the rest was chosen for, and that the clusters are fitted to.


# A sequence too short for its budget, in a batch with others that are not: one free cluster, all of which is read.
READ_ALL = Layout(MILLION, num_clusters=0, top=0, recent=1, sink=0, fitted_len=0)


def require_budget(budget: Budget) -> None:
    if isinstance(budget, str) and budget != "adaptive":
        raise InputError(f"budget must be a share of the tokens or 'adaptive', not {budget!r}.")
    if not isinstance(budget, str | None):
        require_share("budget", budget)


def largest_share(budget: Budget, num_tokens: int, settings: Settings) -> float:
    """Of the tokens, that a step may read."""
    if not isinstance(budget, str | None):
        return budget
    tokens, share = _AUTOMATIC[settings.search]
    return min(max(tokens / max(num_tokens, 1), share), 1)


def least_weight(budget: Budget) -> float:
    return _AUTOMATIC_LEAST_WEIGHT if isinstance(budget, str | None) else 0.0


def _millionths(budget: float) -> int:
    return max(round(budget * MILLION), 1)


def choose_layout(num_valid: int, prompt_len: int, budget: Budget, settings: Settings) -> Layout:
    """Both numbers count valid tokens. The layout changes each time that the sequence has grown by half."""
    if isinstance(budget, str | None):
        fewest = 2 * _AUTOMATIC[settings.search][0]
    else:
        fewest = math.ceil(_FEWEST_TOKENS * MILLION / _millionths(budget))
    fitted_len = max(prompt_len, fewest)
    if fitted_len > max(num_valid, prompt_len):
        return READ_ALL
    while fitted_len * 3 // 2 <= num_valid:
        fitted_len = fitted_len * 3 // 2

    millionths = _millionths(largest_share(budget, fitted_len, settings))
    allowance, least_fixed = fitted_len * millionths // MILLION, max(fitted_len // 10_000, 1)
    if settings.search == "flat":
        # The authors have 64, 192, 192 and 256 clusters at allowances of 327, 983, 1,638 and 3,276 tokens.
        num_clusters = min(allowance * 64 // 327, 192) if allowance < 2457 else MAX_CLUSTERS
        top = min(settings.top_rows, allowance // 4)
    else:  # Clusters of much under 100 tokens would leave most of their pages empty.
        num_clusters, top = min(allowance // 5, max(fitted_len // 100, 8), MAX_CLUSTERS - MAX_SEGMENTS), 0
    recent = max(least_fixed, min(settings.recent_rows, allowance // 4))
    sink = max(least_fixed, min(settings.sink_rows, allowance // 16))
    if sink + recent + top + 1.5 * num_clusters > allowance:
        return READ_ALL
    return Layout(millionths, num_clusters, top, recent, sink, fitted_len)
