"""The five launches of one decode step. None depends on the current length, so a CUDA graph can replay them."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from openattn_plugin.kernels.addressing import count_multiprocessors, kv_argument, padded
from openattn_plugin.kernels.kv_view import KVView
from openattn_plugin.kernels.pdl import pdl_options
from openattn_plugin.kernels.scores import least_score
from openattn_plugin.kernels.softmax import count_lanes, new_partials
from openattn_plugin.kernels.two_level.merging import merge_partials_kernel
from openattn_plugin.kernels.two_level.opening import open_kernel
from openattn_plugin.kernels.two_level.reading import read_kernel
from openattn_plugin.kernels.two_level.records import CLUSTER_TILE, COUNTERS, LOGITS, PAGE_SIZE, TERMS, IndexTensors
from openattn_plugin.kernels.two_level.scan import scan_pages_kernel
from openattn_plugin.kernels.two_level.summaries import COVARIANCE_ROWS, summaries_kernel

# The fastest on an H200 at Llama-3.1-8B's shape. Each fits the shared memory of every card since Ampere.
_SUMMARIES = {"num_warps": 4, "maxnreg": 96}
_SCAN, _SCANS_ON_A_MULTIPROCESSOR = {"PAGES": 2, "STAGES": 3, "num_warps": 2}, 8
_FEW_HEADS = 16  # Up to here latency is the limit, and beyond it throughput.
_READ = {"SPAN": 1024, "LONG_SPAN": 4096, "num_warps": 4}
_FEW, _MANY = (8, 64), (16, 32)  # The clusters that a program ranks, and the tokens that one reads at a time.


class Choice(NamedTuple):
    """What a step read, which only tests look at.

    `page_lists` has each head's opened pages. Split s has the same few cells of each of them, and numbers its cells
    page after page. The numbers that it chose are chosen[s::num_splits][:num_chosen[s]].
    """

    page_lists: Tensor
    chosen: Tensor
    num_chosen: Tensor


def step_triton(
    q: Tensor,
    scale: float,
    index: IndexTensors,
    kv: KVView,
    seq_lens: Tensor,
    valid_mask: Tensor,
    usage: Tensor,
    *,
    max_chosen: int,
    max_splits: int,
    opening_sigmas: float,
    most_opened: float,
    least_weight: float,
    proxies: bool,
    slots: Tensor | None = None,
    new_token: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Choice]:
    """Given `new_token`, it first stores that as each sequence's last, and leaves the index ready for the next step."""
    (batch_size, num_heads, head_dim), (_, num_kv_heads, num_clusters) = q.shape, index.counts.shape
    group, num_pages = num_heads // num_kv_heads, index.positions.shape[2] // PAGE_SIZE.value
    lanes, cluster_tiles = count_lanes(group), triton.cdiv(num_clusters, CLUSTER_TILE.value)
    all_heads, num_partials = batch_size * num_kv_heads, 1 + cluster_tiles + max_splits
    shape, pdl, kv_arg = {"KV_HEADS": num_kv_heads, "GROUP": group}, pdl_options(), kv_argument(kv)

    def scratch(length: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return q.new_empty(batch_size, num_kv_heads, length, dtype=dtype)

    logits, terms = scratch(LOGITS.value * num_clusters * lanes), scratch(TERMS.value * lanes)
    quantised_q, counters = scratch(lanes * head_dim, torch.int8), scratch(COUNTERS.value, torch.int32)
    partials, directions = new_partials(q, num_partials), scratch(head_dim * lanes)
    summaries_kernel[2 + cluster_tiles + proxies * head_dim // COVARIANCE_ROWS.value, all_heads](
        q, *new_token or (None, None), kv_arg, slots, seq_lens, valid_mask,
        index.layouts, index.sinks, index.weights, index.used_clusters, index.summaries,
        index.covariances, index.covariance_scales, logits, directions, quantised_q, terms, counters, partials,
        scale, valid_mask.stride(0), num_clusters, index.sinks.shape[1], num_partials,
        **shape, LANES=lanes, HEAD_DIM=head_dim, USE_PDL=pdl["USE_PDL"], **_SUMMARIES,
    )  # fmt: skip

    page_lists, are_few = scratch(num_pages, torch.int32), all_heads <= _FEW_HEADS
    ranked, tile = _FEW if are_few else _MANY
    open_kernel[triton.cdiv(num_clusters, ranked) + proxies * cluster_tiles, all_heads](
        slots, index.layouts, index.counts, index.used_clusters, index.first_pages, index.summaries,
        logits, directions, partials, terms, page_lists, counters,
        float(opening_sigmas), float(most_opened), least_weight, num_clusters, num_pages, num_partials, max_chosen,
        **shape, LANES=lanes, HEAD_DIM=head_dim, CLUSTERS=padded(num_clusters), RANKED=ranked, **pdl,
    )  # fmt: skip

    scores = scratch(index.positions.shape[2], torch.int16)
    at_once = _SCANS_ON_A_MULTIPROCESSOR * count_multiprocessors(q)
    programs_each = min(triton.cdiv(2 * at_once, all_heads), num_pages // 4)
    scan_pages_kernel[(programs_each, all_heads) if are_few else (max(at_once, 2 * all_heads),)](
        slots, index.layouts, index.codes, index.code_scales, logits, quantised_q, terms, page_lists, counters, scores,
        all_heads, num_clusters, num_pages,
        KV_HEADS=num_kv_heads, ALL_HEADS=None if are_few else padded(all_heads), LANES=lanes, HEAD_DIM=head_dim,
        **pdl, **_SCAN,
    )  # fmt: skip

    chosen, num_chosen = scratch(max_chosen, torch.int32), scratch(max_splits, torch.int32)
    read_kernel[max_splits, all_heads](
        q, kv_arg, slots, index.layouts, index.positions, logits, page_lists, counters, scores, chosen, num_chosen,
        partials, scale, least_score(least_weight), num_clusters, num_pages, num_partials, max_chosen,
        **shape, LANES=lanes, HEAD_DIM=head_dim, PROXIES=proxies, TILE=min(tile, 8192 // head_dim), **pdl, **_READ,
    )  # fmt: skip

    result = torch.empty_like(q)
    merge_partials_kernel[group + bool(new_token), all_heads](
        index, kv_arg, slots, seq_lens, valid_mask, counters, partials, num_chosen, result, usage,
        valid_mask.stride(0), num_clusters, num_pages, num_partials, max_splits,
        **shape, HEAD_DIM=head_dim, PARTIALS=padded(num_partials), PROXIES=proxies, **pdl,
    )  # fmt: skip
    return result, Choice(page_lists, chosen, num_chosen)
