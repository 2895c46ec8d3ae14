"""A dense decode step that reads the sequences' lengths on the device, so that a CUDA graph can replay it.

Bound by reading the keys and values. A program takes one split of one KV head's tokens, for the whole group.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels.addressing import count_multiprocessors, kv_argument, load_tokens, locate, store_token
from openattn_plugin.kernels.kv_view import KVView
from openattn_plugin.kernels.pdl import pdl_options, wait_for_previous
from openattn_plugin.kernels.softmax import (
    NO_LOGIT,
    accumulate,
    count_lanes,
    empty_partial,
    load_queries,
    merge_partials,
    new_partials,
    store_partial,
)
from sparseattn_core.jit import with_fp_fusion

# With so few registers, four programs fit on a multiprocessor, and hide each other's waits.
_LAUNCH = {"TILE": 64, "num_warps": 4, "num_stages": 2, "maxnreg": 128}
_WIDE_LAUNCH = _LAUNCH | {"TILE": 32}
_PROGRAMS_ON_A_MULTIPROCESSOR, _MAX_SPLITS = 4, 128


@with_fp_fusion
@triton.jit(do_not_specialize=["num_splits"])
def _dense_kernel(
    q, new_keys, new_values, kv, slots, seq_lens, valid_mask, partials, scale, mask_stride, num_splits, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, HEAD_DIM: tl.constexpr, TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    wait_for_previous(USE_PDL)
    split, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    slot, kv_head, _ = locate(slots, head, KV_HEADS)
    seq_len, queries = tl.load(seq_lens + slot), load_queries(q, head, HEAD_DIM, GROUP, LANES)
    oldest = 0 if window is None else tl.maximum(seq_len - window, 0)
    split_len = tl.cdiv(seq_len - oldest, num_splits * TILE) * TILE
    begin = oldest + split * split_len
    end = tl.minimum(begin + split_len, seq_len)
    if new_keys is not None:  # noqa: SIM102 (this one is decided at compile time)
        if split == (seq_len - 1 - oldest) // split_len:
            new = head * HEAD_DIM
            store_token(kv, slot, kv_head, seq_len - 1, new_keys + new, new_values + new, HEAD_DIM)

    partial = empty_partial(HEAD_DIM, LANES)
    valid_mask, first = valid_mask + slot * mask_stride, begin + tl.arange(0, TILE)
    next_valid = tl.load(valid_mask + first, first < end, other=0)  # Triton doesn't pipeline loads of single bytes.
    for start in range(begin, end, TILE):
        positions, is_valid = start + tl.arange(0, TILE), next_valid != 0
        next_valid = tl.load(valid_mask + positions + TILE, positions + TILE < end, other=0)
        keys, values = load_tokens(kv, slot, kv_head, positions, positions < end, HEAD_DIM)
        logits = tl.where(is_valid[:, None], tl.dot(keys, queries) * scale, NO_LOGIT)
        partial = accumulate(partial, logits, None, values)
    store_partial(partials, partial, head, split, num_splits, GROUP)


@with_fp_fusion
@triton.jit(do_not_specialize=["num_splits"])
def _merge_dense_kernel(
    partials, result, num_splits, HEAD_DIM: tl.constexpr, SPLITS: tl.constexpr, USE_PDL: tl.constexpr
):
    wait_for_previous(USE_PDL)
    query = tl.program_id(0).to(tl.int64)
    merge_partials(partials, result, query, num_splits, tl.arange(0, SPLITS) < num_splits, HEAD_DIM)


def dense_step_triton(
    q: Tensor,
    new_token: tuple[Tensor, Tensor] | None,
    scale: float,
    kv: KVView,
    seq_lens: Tensor,
    valid_mask: Tensor,
    slots: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """Store the new key and value (batch, KV heads, head dim), if given, as each sequence's last token, and attend."""
    (batch_size, num_heads, head_dim), num_kv_heads = q.shape, kv.keys.shape[1]
    programs = _PROGRAMS_ON_A_MULTIPROCESSOR * count_multiprocessors(q)
    num_splits = min(max(programs // (batch_size * num_kv_heads), 1), _MAX_SPLITS)
    group, partials, result, pdl = (
        num_heads // num_kv_heads,
        new_partials(q, num_splits),
        torch.empty_like(q),
        pdl_options(),
    )
    _dense_kernel[num_splits, batch_size * num_kv_heads](
        q, *new_token or (None, None), kv_argument(kv), slots, seq_lens, valid_mask, partials,
        scale, valid_mask.stride(0), num_splits, window,
        KV_HEADS=num_kv_heads, GROUP=group, LANES=count_lanes(group), HEAD_DIM=head_dim,
        USE_PDL=pdl["USE_PDL"], **_LAUNCH if head_dim < 256 else _WIDE_LAUNCH,
    )  # fmt: skip
    _merge_dense_kernel[(batch_size * num_heads,)](
        partials, result, num_splits, HEAD_DIM=head_dim, SPLITS=max(triton.next_power_of_2(num_splits), 16), **pdl
    )
    return result
