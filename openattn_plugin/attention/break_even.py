"""Where the automatic budget stays dense. docs/benchmarks.md has the measurements, which are from an H200."""

from openattn_plugin.attention.metadata import StepMetadata
from openattn_plugin.cluster_index.batch import DecodeBatch
from openattn_plugin.kernels.constants import MILLION

# Each cost is given as the bytes that one layer's dense attention reads in the same time.
_EAGER_STEP = 8 * 2**30  # The host's launches.
_REPLAYED_STEP = 100 * 2**20  # The kernels' latency.
_BUILD = 32 * 2**30  # One sequence's index.
_ANSWER = 7 * 2**30  # The further launches of a sparse answer's first steps, which no graph replays.
_TOKEN_COST = 5  # A token that is searched for and gathered takes as long as so many that are streamed.


def reason_to_stay_dense(step: StepMetadata, batch: DecodeBatch, is_replayed: bool) -> str | None:
    first, seq_len, request = step.cache.layers[step.sparse_layers[0]], max(batch.host_lens), step.call.request
    num_slots, num_kv_heads, _, head_dim = first.storage.view.shape
    dense_bytes = 2 * num_slots * num_kv_heads * seq_len * head_dim * first.storage.view.keys.element_size()
    share = max(layout.millionths for layout in batch.layouts) / MILLION
    saved = dense_bytes * (1 - _TOKEN_COST * share) - (_REPLAYED_STEP if is_replayed else _EAGER_STEP)
    if batch.backend != "triton" or saved <= 0:
        return "sparse would be slower here, and no budget was given"
    if request and is_replayed and first.clusters.fit is None:
        # An answer may end at any step. So the index is built once the dense steps have lost as much time as building
        # takes, and only if as many may follow. That costs at most twice what knowing the answer's length would.
        steps = min(seq_len - request.input_len, request.max_len - seq_len - len(step.sparse_layers) + 1)
        if saved * steps < num_slots * _BUILD:
            return "too few tokens would repay an index, and no budget was given"
    elif request and is_replayed and saved * (request.max_len - request.input_len) < _ANSWER:
        return "too few tokens would repay sparse steps' launches, and no budget was given"
    return None


def build_next_layer(step: StepMetadata, batch: DecodeBatch) -> bool:
    """Build one layer's index, so that no token waits for all. True while others are left for later steps."""
    waiting = [n for n in step.sparse_layers if not step.cache.layers[n].clusters.is_fitted_for(batch)]
    if len(waiting) > 1:
        step.cache.layers[waiting[0]].storage.reserve(step.cache.length, step.state.history.length)
        step.prepared_index(waiting[0], batch)
    return len(waiting) > 1
