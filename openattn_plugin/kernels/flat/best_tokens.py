"""Step 5: each opened cluster's best tokens by their scores.

Bound by gathering scores through the member lists. A program takes one opened cluster at a time, and bisects for the
score that its quota reaches. The first tile of members stays in registers. A larger cluster's other scores are
gathered once, into list order, and streamed from there.
"""

import triton
import triton.language as tl

from openattn_plugin.kernels.flat.shapes import NO_SCORE
from sparseattn_core.jit import with_fp_fusion


@triton.jit
def _gather(scores, members, item, count):
    tokens = tl.load(members + item, item < count, other=0)
    return tokens, tl.load(scores + tokens, item < count, other=NO_SCORE).to(tl.int32)


@triton.jit
def _emit(chosen, tokens, score, threshold, ties):
    """Write the tokens above `threshold`, and the first `ties` at it. Gives the number written, and the ties left."""
    kinds = (score > threshold).to(tl.int32) + ((score == threshold).to(tl.int32) << 16)
    ranks, denominators = tl.cumsum(kinds, 0), tl.sum(kinds, 0)
    is_chosen = (score > threshold) | ((score == threshold) & (ranks >> 16 <= ties))
    tl.store(chosen + (ranks & 0xFFFF) + tl.minimum(ranks >> 16, ties) - 1, tokens, is_chosen)
    taken_ties = tl.minimum(denominators >> 16, ties)
    return (denominators & 0xFFFF) + taken_ties, ties - taken_ties


@with_fp_fusion
@triton.jit(do_not_specialize=["clusters", "list_len"])
def best_tokens_kernel(
    scores, members, starts, counts, quotas, quota_ends, opened, opened_counts, listed_scores, tokens, owners,
    capacity, clusters, list_len, width, FIXED_ITEMS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    head, lane = tl.program_id(1).to(tl.int64), tl.arange(0, TILE)
    scores += head * capacity
    for turn in range(tl.program_id(0), tl.load(opened_counts + head), tl.num_programs(0)):
        cluster = tl.load(opened + head * clusters + turn)
        place = head * clusters + cluster
        count, quota, first = (
            tl.load(counts + place),
            tl.load(quotas + place),
            head * list_len + tl.load(starts + place),
        )
        member_list, member_scores = members + first, listed_scores + first
        output = head * width + FIXED_ITEMS + tl.load(quota_ends + place) - quota

        first_tokens, first_scores = _gather(scores, member_list, lane, count)
        high = tl.max(first_scores, 0)
        low = tl.min(tl.where(first_scores > NO_SCORE, first_scores, -NO_SCORE), 0)
        for start in range(TILE, count, TILE):
            _, score = _gather(scores, member_list, start + lane, count)
            tl.store(member_scores + start + lane, score, start + lane < count)
            high = tl.maximum(high, tl.max(score, 0))
            low = tl.minimum(low, tl.min(tl.where(score > NO_SCORE, score, -NO_SCORE), 0))
        tl.debug_barrier()

        # At least `quota` scores reach `low`, and `above` of them, no more than `quota`, exceed `high`.
        above = quota * 0
        while (low < high) & (above < quota):
            middle = (low + high) >> 1
            found = tl.sum((first_scores > middle).to(tl.int32), 0)
            for start in range(TILE, count, TILE):
                score = tl.load(member_scores + start + lane, start + lane < count, other=NO_SCORE)
                found += tl.sum((score > middle).to(tl.int32), 0)
            low = tl.where(found > quota, middle + 1, low)
            high = tl.where(found > quota, high, middle)
            above = tl.where(found > quota, above, found)

        written, ties = _emit(tokens + output, first_tokens, first_scores, high, quota - above)
        for start in range(TILE, count, TILE):
            more_tokens = tl.load(member_list + start + lane, start + lane < count)
            score = tl.load(member_scores + start + lane, start + lane < count, other=NO_SCORE).to(tl.int32)
            more, ties = _emit(tokens + output + written, more_tokens, score, high, ties)
            written += more
        for start in range(0, quota, 128):
            item = start + tl.arange(0, 128)
            tl.store(owners + output + item, cluster, item < quota)
