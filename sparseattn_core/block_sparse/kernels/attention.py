"""Hybrid attention in one running softmax.

Bound by the tensor cores. A program takes one block of queries of one head through three loops:

1. the whole blocks that its row keeps, with no bounds and no bias, which is nearly all of the work;
2. the edge: a short last block, if kept, and the exact tokens, which follow it;
3. the pooled groups, each with the log of its count as a bias.

Under a causal mask the edge is the row's own block. The queries may then start later than the keys, at `query_start`.

Programs start in the order of the mask's schedule. Logits are in base 2.

Tracking each query's largest logit takes a third of the loop's instructions. bfloat16 weights have float32's range, so
the "fixed" pass measures logits from the largest in one reference block, and never rescales. The "repair" pass then
redoes, with a running maximum, any tile that left the range. float16 and FP8 take one "running" pass. On Hopper,
`hopper.py` has a faster first pass for the usual settings.
"""

import functools
import math
import warnings
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparseattn_core.block_sparse.kernels import tiles
from sparseattn_core.block_sparse.kernels.block_lists import key_range, list_blocks, schedule_causal_rows, schedule_rows
from sparseattn_core.block_sparse.kernels.block_rows import (
    UNSPECIALISED,
    edge_biases,
    find_row,
    is_in_range,
    is_query,
    store_outputs,
)
from sparseattn_core.block_sparse.kernels.operands import Groups, Operands
from sparseattn_core.block_sparse.kernels.pooling import pool, valid_keys
from sparseattn_core.block_sparse.kernels.products import (
    NO_LOGIT,
    fp8_reference,
    fp8_value_products,
    key_products,
    load_tile,
    scale_of_queries,
    scales_of_head,
)
from sparseattn_core.block_sparse.kernels.quantisation import quantise_all
from sparseattn_core.jit import IS_REHEARSAL, cdiv, with_fast_launch


@triton.jit
def _largest(products, scale):
    return (tl.max(products, 1, keep_dims=True) * scale).reshape(products.shape[0])


@triton.jit
def _accumulate(softmax, q, k, v, tile_scales, batch, head, start, scale, bias, PASS: tl.constexpr):
    """Add the key tile at `start` to the softmax. `bias` broadcasts to its logits, or is None."""
    out, denominator, reference, running_max, value_scale = softmax
    logits, logit_scale = key_products(q, k, tile_scales, batch, head, start, scale)
    if bias is not None:
        logits, logit_scale = logits * logit_scale + bias, 1.0
    if PASS != "fixed":
        if v.dtype.is_fp8():
            new_reference, running_max = fp8_reference(_largest(logits, logit_scale), running_max)
        else:
            new_reference = tl.maximum(reference, _largest(logits, logit_scale))
        decay = tl.exp2(reference - new_reference)
        denominator, reference = denominator * decay, new_reference
    weights = tl.exp2(logits * logit_scale - reference[:, None])
    if v.dtype.is_fp8():
        sums, new_scale = fp8_value_products(weights, v, tile_scales, batch, head, start)
        out, value_scale = tl.fma(out, (decay * (value_scale / new_scale))[:, None], sums), new_scale
    else:
        if PASS != "fixed":
            out *= decay[:, None]
        out = tl.dot(weights.to(v.dtype), load_tile(v, batch, head, start), out)
    return out, denominator + tl.sum(weights, 1), reference, running_max, value_scale


@with_fast_launch
@triton.jit(do_not_specialize=UNSPECIALISED)
def _attention_kernel(
    q, k, v, pooled_k, pooled_v, query_scales, tile_scales, pooled_scales, centres, biases, bits, lists, counts,
    schedule, references, num_keys, key_mask, result, places, places_stride, corrections, out_of_range, num_heads,
    heads_per_mask, exact_items, rows, groups, seq_len, masked, mask_start, scale, query_start,
    KV_GROUP: tl.constexpr, BLOCK: tl.constexpr, COMPENSATION: tl.constexpr, HEAD_DIM: tl.constexpr, PASS: tl.constexpr,
    HAS_MASK: tl.constexpr, MASK_IN_BLOCKS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    if PASS == "repair":  # noqa: SIM102 (only this pass compiles the load)
        if tl.load(out_of_range + program) == 0:
            return
    masked_keys, key_end = key_range(num_keys, masked, seq_len)
    batch, head, first_query, row_list, kept, edge, pooled, bias_row, near = find_row(
        program, bits, lists, counts, schedule, references, num_heads, heads_per_mask, exact_items, rows, groups,
        seq_len, masked, masked_keys, BLOCK, COMPENSATION, query_start is not None,
    )  # fmt: skip

    skipped, kv_head, positions = 0, head // KV_GROUP, first_query + tl.arange(0, BLOCK)
    if query_start is not None:
        skipped, key_end = query_start, tl.minimum(first_query + BLOCK, key_end)
    queries = load_tile(q, batch, head, first_query - skipped)
    if tile_scales is not None:
        flat_head = batch * num_heads + head
        scale *= scale_of_queries(query_scales, flat_head, positions[:, None], seq_len)
        tile_scales = scales_of_head(tile_scales, flat_head, seq_len)
        pooled_scales = scales_of_head(pooled_scales, flat_head, groups)
    if PASS == "fixed":
        products, near_scale = key_products(queries, k, tile_scales, batch, kv_head, near // KEYS * KEYS, scale)
        reference = _largest(products, near_scale)
    else:
        reference = tl.full([BLOCK], NO_LOGIT, tl.float32)
    out, denominator = tl.zeros([BLOCK, HEAD_DIM], tl.float32), tl.zeros([BLOCK], tl.float32)
    softmax, lanes = (out, denominator, reference, reference, tl.full([], 1, tl.float32)), tl.arange(0, KEYS)

    TILES: tl.constexpr = BLOCK // KEYS
    for step in range(kept * TILES):
        start, bias = tl.load(row_list + step // TILES) * BLOCK + step % TILES * KEYS, None
        if MASK_IN_BLOCKS:
            bias = tl.where(
                valid_keys(key_mask, batch, start + lanes, seq_len, mask_start, seq_len, True), 0.0, -math.inf
            )[None, :]
        softmax = _accumulate(softmax, queries, k, v, tile_scales, batch, kv_head, start, scale, bias, PASS)

    for start in tl.range(tl.where(edge < key_end, edge // KEYS * KEYS, key_end), key_end, KEYS, num_stages=1):
        edge_bias = edge_biases(
            start + lanes, edge, first_query, key_mask, batch, key_end, masked, mask_start, COMPENSATION, HAS_MASK
        )[None, :]
        if query_start is not None:
            edge_bias = tl.where(start + lanes[None, :] <= positions[:, None], edge_bias, -math.inf)
        softmax = _accumulate(softmax, queries, k, v, tile_scales, batch, kv_head, start, scale, edge_bias, PASS)

    if COMPENSATION != "none":
        for start in range(0, pooled, KEYS):
            log2 = tl.load(biases + bias_row.to(tl.int64) * groups + start + lanes)[None, :]
            softmax = _accumulate(
                softmax, queries, pooled_k, pooled_v, pooled_scales, batch, kv_head, start, scale, log2, PASS
            )

    out, denominator, _, _, value_scale = softmax
    out *= (value_scale / tl.where(denominator == 0, 1.0, denominator))[:, None]
    outputs, coordinates = (result, places, places_stride, corrections, centres), tl.arange(0, HEAD_DIM)
    if query_start is not None:
        positions, first_query = positions - skipped, first_query - skipped
        seq_len, masked = seq_len - skipped, masked - skipped
    store_outputs(out, positions, coordinates, first_query, batch, head, outputs, num_heads, seq_len, masked, BLOCK)
    if PASS == "fixed":
        is_lost = is_query(positions, first_query, seq_len, masked) & ~is_in_range(denominator)
        tl.store(out_of_range + program, tl.max(is_lost.to(tl.int32), 0))


_tuned_kernel = triton.autotune(tiles.OTHER_TILES, key=["BLOCK", "HEAD_DIM"], cache_results=True)(_attention_kernel)


def hybrid_attention_triton(
    tokens: Operands,
    groups: Groups | None,
    mask: tuple[Tensor, Tensor | None, Tensor | None],
    exact_tokens: int,
    key_mask: Tensor | None,
    places: Tensor | None,
    corrections: Tensor | None,
    scale: float | None = None,
    out: Tensor | None = None,
    *,
    block_size: int,
    group_size: int,
    compensation: str,
    is_causal: bool = False,
    on_hopper_kernel: bool | None = None,
) -> Tensor:
    """The kernels of `attend`, on aligned tensors of the current device. `mask` has the fields of a `BlockMask`.

    `is_causal` is for `causal.attend_causally`. Only the check of Hopper's kernel gives `on_hopper_kernel`.
    """
    bits, references, num_keys = mask[0].contiguous(), *mask[1:]
    (batch, num_heads, num_queries, head_dim), masks = tokens.q.shape, len(bits)
    seq_len, kv_group = tokens.k.shape[2], num_heads // tokens.k.shape[1]
    masked, device, is_fp8 = seq_len - exact_tokens, tokens.q.device, tokens.has_fp8_values
    mask_start = seq_len if key_mask is None else seq_len - key_mask.shape[1]
    exact_programs = batch * num_heads * cdiv(exact_tokens, block_size)
    result = bits.new_empty(batch, num_queries, num_heads, head_dim, dtype=tokens.dtype) if out is None else out
    (means, log2_counts), is_disjoint = groups or (tokens, None), compensation == "disjoint"
    lists, counts, biases = list_blocks(
        bits, num_keys, log2_counts if is_disjoint else None, masked, block_size, group_size, is_causal
    )
    query_start = seq_len - num_queries
    schedule = schedule_causal_rows(bits, query_start // block_size, kv_group) if is_causal else schedule_rows(counts)
    programs = exact_programs + batch // masks * len(schedule)
    out_of_range = bits.new_zeros(programs + 1, dtype=torch.int32)
    arguments = (
        tokens.query_scales, tokens.tile_scales, means.tile_scales, tokens.centres if is_fp8 else None,
        biases if is_disjoint else log2_counts, bits, lists, counts, schedule, references, num_keys,
        key_mask, result, places, seq_len if places is not None and places.ndim == 2 else 0, corrections, out_of_range,
        num_heads, num_heads if masks > 1 else 0, exact_programs, len(schedule),
        means.k.shape[2] if groups else 0, seq_len, masked, mask_start,
        math.log2(math.e) * (head_dim**-0.5 if scale is None else scale), query_start if is_causal else None,
    )  # fmt: skip
    constants = {"COMPENSATION": compensation, "HAS_MASK": key_mask is not None, "KV_GROUP": kv_group}
    passes = ["fixed", "repair"] if tokens.v.dtype == torch.bfloat16 else ["running"]
    is_usual = tokens.v.dtype != torch.float16 and block_size == 128 and mask_start >= masked
    if on_hopper_kernel is None and is_usual:
        is_given = (x is not None for x in (references, num_keys, key_mask, places, corrections))
        dtypes = tokens.dtype, tokens.k.dtype, tokens.v.dtype
        check = hopper_kernel_works.__wrapped__ if IS_REHEARSAL.get() else hopper_kernel_works  # It has no verdict.
        on_hopper_kernel = check(device, head_dim, compensation, dtypes, kv_group * is_causal, *is_given)
    if on_hopper_kernel:
        from sparseattn_core.block_sparse.kernels.hopper import first_pass

        first_pass((*tokens[:3], means.k, means.v), arguments, programs, **constants)
        del passes[0]

    is_hopper = tiles.is_hopper(device)
    tile = tiles.hopper_tile(block_size, is_fp8) if is_hopper else tiles.OTHER_TILES[0]
    for softmax_pass in passes:
        is_tuned = not is_hopper and softmax_pass != "repair"
        launches = [(_tuned_kernel, {})] if is_tuned else [(_attention_kernel, tile.all_kwargs())]
        if is_tuned and IS_REHEARSAL.get():  # The tuner would time kernels that don't run, and store the winner.
            launches = [(_attention_kernel, other.all_kwargs()) for other in tiles.OTHER_TILES]
        for kernel, options in launches:
            kernel[(programs,)](
                tiles.token_descriptor(tokens.q, block_size), *tiles.key_descriptors(tokens, tiles.KEYS),
                *tiles.key_descriptors(means, tiles.KEYS), *arguments, **constants, **options, BLOCK=block_size,
                HEAD_DIM=head_dim, PASS=softmax_pass, MASK_IN_BLOCKS=mask_start < masked, KEYS=tiles.KEYS,
            )  # fmt: skip
    return result


@functools.cache
def hopper_kernel_works(
    device: torch.device,
    head_dim: int,
    compensation: str,
    dtypes: tuple[torch.dtype, ...],
    causal_group: int,
    *is_given: bool,
) -> bool:
    """Whether this variant of Hopper's kernel compiles, and agrees with the general kernel on a small ragged problem.

    Gluon is experimental, so any release of Triton may break it. Triton's interpreter can't run it at all.
    `dtypes` are the model's, the keys' and the values'. `is_given` says which optional tensors the variant has.
    `causal_group` is the heads that share a KV head under a causal mask, and 0 with no such mask.
    """
    if not tiles.is_hopper(device) or triton.knobs.runtime.interpret:
        return False
    has_references, has_num_keys, has_key_mask, has_places, has_corrections = is_given
    seq_len, exact_tokens = (630, 0) if has_num_keys or causal_group else (700, 70)
    noise = torch.Generator(device).manual_seed(0)
    normal = functools.partial(torch.randn, generator=noise, device=device, dtype=dtypes[0])
    rows = torch.tensor([0b00001, 0b10110, 0b01100, 0b11111, 0b10001], dtype=torch.uint8, device=device)
    tokens = Operands(*normal(3, 2, 2, seq_len, head_dim))
    if causal_group:
        rows &= 2 ** torch.arange(5, dtype=torch.uint8, device=device) - 1
        tokens = Operands(normal(1, 2 * causal_group, seq_len - 128, head_dim), tokens.k[:1], tokens.v[:1])
    numbers = torch.arange(seq_len, dtype=torch.int32, device=device).flip(0)
    mask = (
        rows.view(1, 1, -1, 1).repeat(1, tokens.q.shape[1], 1, 1),
        numbers[:10] % 5 if has_references else None,
        numbers[0] - 30 if has_num_keys else None,
    )
    sizes: dict[str, Any] = {"block_size": 128, "group_size": 32, "compensation": compensation}
    key_mask = normal(2, exact_tokens) < 0.5 if has_key_mask else None
    groups = None if compensation == "none" else pool(tokens.k, tokens.v, key_mask, seq_len - exact_tokens, 32)
    if dtypes[1] == torch.int8:
        tokens, groups = quantise_all(tokens, groups, key_mask, rounds_values=dtypes[2].itemsize == 1)
    run = functools.partial(
        hybrid_attention_triton, tokens, groups, mask, exact_tokens, key_mask, numbers if has_places else None,
        normal(2, 2, 20, head_dim) / 8 if has_corrections else None, **sizes, is_causal=causal_group > 0,
    )  # fmt: skip
    tolerance = 0.1 if tokens.has_fp8_values else 0.03  # The two kernels round different tiles of weights.
    expected = run(on_hopper_kernel=False).float()
    try:
        found = run(on_hopper_kernel=True)
        if IS_REHEARSAL.get() or ((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all():
            return True
        cause = "its results differ from the general kernel's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Importing and compiling fail with errors of many types.
        cause = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
    message = (
        f"Sparse attention takes its general kernel, a fifth slower. Hopper's fails in Triton {triton.__version__}"
    )
    warnings.warn(f"{message}: {cause}", stacklevel=1)
    return False
