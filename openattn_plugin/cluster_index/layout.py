"""How one sequence's budget divides between clusters and the tokens that are read exactly."""

import math
from typing import NamedTuple

from openattn_plugin.kernels.constants import MILLION
from openattn_plugin.settings import Settings

_FEWEST_TOKENS = 16  # A smaller allowance has no room for the sink, the recent tokens and three clusters.
MAX_CLUSTERS = 256
MAX_SEGMENTS = 32  # Of those clusters, the two-level search keeps so many for tokens that come after the fit.
# The automatic budget reads so many tokens, which was as accurate as dense at 7,000, and never under this share.
_SAFE_TOKENS, _LEAST_AUTOMATIC = 700, 0.03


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


def automatic_budget(num_tokens: int) -> float:
    return min(max(_SAFE_TOKENS / max(num_tokens, 1), _LEAST_AUTOMATIC), 1)


def _millionths(budget: float) -> int:
    return max(round(budget * MILLION), 1)


def choose_layout(num_valid: int, prompt_len: int, budget: float | None, settings: Settings) -> Layout:
    """Both numbers count valid tokens. The layout changes each time that the sequence has grown by half."""
    fewest = 2 * _SAFE_TOKENS if budget is None else math.ceil(_FEWEST_TOKENS * MILLION / _millionths(budget))
    fitted_len = max(prompt_len, fewest)
    if fitted_len > max(num_valid, prompt_len):
        return READ_ALL
    while fitted_len * 3 // 2 <= num_valid:
        fitted_len = fitted_len * 3 // 2

    millionths = _millionths(budget or automatic_budget(fitted_len))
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
