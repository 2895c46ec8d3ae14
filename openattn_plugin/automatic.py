"""Where the automatic budget stays dense. docs/benchmarks.md has the measurements, which are from an H200."""

from openattn_plugin.cache import OpenAttentionCache
from openattn_plugin.kernels.constants import MILLION
from openattn_plugin.layer import Context

# Each is in bytes that one layer's dense attention reads in the same time.
_EAGER_STEP = 8 * 2**30  # The host's launches.
_REPLAYED_STEP = 100 * 2**20  # The kernels' latency.
_BUILD = 32 * 2**30  # For each sequence.
_ROW_COST = 5  # A row that is searched for and gathered takes as long as so many that are streamed.


def reason_to_stay_dense(cache: OpenAttentionCache, context: Context, is_replayed: bool) -> str | None:
    first, length = cache.layers[0], cache.ledger.length
    batch, heads, _, size = first.storage.keys.shape
    sequence_bytes = 2 * heads * length * size * first.storage.keys.element_size()
    share = max(layout.millionths for layout in context.plan.layouts) / MILLION
    saved = batch * sequence_bytes * (1 - _ROW_COST * share) - (_REPLAYED_STEP if is_replayed else _EAGER_STEP)
    if context.backend != "triton" or saved <= 0:
        return "sparse would be slower here, and no budget was given"
    # An answer may end at any step. Building once as much has been lost costs at most twice what foresight would.
    steps = min(length - cache.input_tokens, cache.most_tokens - length - len(cache.layers) + 1)
    if is_replayed and first.codebook is None and saved * steps < batch * _BUILD:
        return "too few tokens would repay an index, and no budget was given"
    return None


def fit_next_layer(cache: OpenAttentionCache, context: Context) -> bool:
    """Build one layer's index, so that no token waits for all. True while others are left for later steps."""
    waiting = [layer for layer in cache.layers if not layer.is_fitted_for(context.plan)]
    if len(waiting) > 1:
        waiting[0].get_ready(context)
    return len(waiting) > 1
