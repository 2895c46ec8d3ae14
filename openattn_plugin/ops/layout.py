"""How one sequence's budget divides between clusters and exact rows."""

import math
from typing import NamedTuple

from openattn_plugin.kernels.constants import MILLION
from openattn_plugin.ops.settings import Settings

_FEWEST_ROWS = 16  # A smaller allowance has no room for the sink, the recent rows and three clusters.
MOST_CLUSTERS = 256
MOST_STRETCHES = 32  # Of those, the two-level search keeps so many for rows that come after the fit.
# The automatic budget: so many rows were as accurate as dense at 7,000 tokens, and never under this share.
_SAFE_ROWS, _LEAST_AUTOMATIC = 700, 0.03


class Layout(NamedTuple):
    millionths: int  # The budget.
    clusters: int  # Those that are fitted.
    top: int
    recent: int
    sink: int
    fitted_rows: int  # The length that the rest was chosen for, and that the clusters are fitted to.


# A sequence too short for its budget, in a batch with others that are not: one free cluster, all of which is read.
READ_ALL = Layout(MILLION, clusters=0, top=0, recent=1, sink=0, fitted_rows=0)


def automatic_budget(rows: int) -> float:
    return min(max(_SAFE_ROWS / max(rows, 1), _LEAST_AUTOMATIC), 1)


def _millionths(budget: float) -> int:
    return max(round(budget * MILLION), 1)


def choose_layout(rows: int, prompt_rows: int, budget: float | None, settings: Settings) -> Layout:
    """The layout of a sequence of `rows` real rows. It changes each time that the prompt has grown by half."""
    fewest = 2 * _SAFE_ROWS if budget is None else math.ceil(_FEWEST_ROWS * MILLION / _millionths(budget))
    fitted_rows = max(prompt_rows, fewest)
    if fitted_rows > max(rows, prompt_rows):
        return READ_ALL
    while fitted_rows * 3 // 2 <= rows:
        fitted_rows = fitted_rows * 3 // 2

    millionths = _millionths(budget or automatic_budget(fitted_rows))
    allowance, edge = fitted_rows * millionths // MILLION, max(fitted_rows // 10_000, 1)
    if settings.search == "flat":
        # The authors have 64, 192, 192 and 256 clusters at allowances of 327, 983, 1,638 and 3,276 rows.
        clusters = min(allowance * 64 // 327, 192) if allowance < 2457 else MOST_CLUSTERS
        top = min(settings.top_rows, allowance // 4)
    else:  # Clusters of much under 100 rows would leave most of their pages empty.
        clusters, top = min(allowance // 5, max(fitted_rows // 100, 8), MOST_CLUSTERS - MOST_STRETCHES), 0
    recent = max(edge, min(settings.recent_rows, allowance // 4))
    sink = max(edge, min(settings.sink_rows, allowance // 16))
    if sink + recent + top + 1.5 * clusters > allowance:
        return READ_ALL
    return Layout(millionths, clusters, top, recent, sink, fitted_rows)
