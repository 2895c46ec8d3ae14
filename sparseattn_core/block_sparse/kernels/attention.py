"""Hybrid attention in one running softmax.

Bound by the tensor cores. A program takes one block of queries of one head through three loops:

1. the whole blocks that its row keeps, with no bounds and no bias, which is nearly all of the work;
2. the edge: a short last block, if kept, and the exact tokens, which follow it;
3. the pooled groups, each with the log of its count as a bias.

Programs start in the order of the mask's schedule. Logits are in base 2.

Tracking each query's largest logit takes a third of the loop's instructions. bfloat16 weights have float32's range, so
the "fixed" pass measures logits from the largest in one reference block, and never rescales. The "repair" pass then
redoes, with a running maximum, any tile that left the range. float16 takes one "running" pass. On Hopper, `hopper.py`
has a faster "fixed" pass for the usual settings.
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
from sparseattn_core.block_sparse.kernels.block_lists import key_range, list_blocks, schedule_rows
from sparseattn_core.block_sparse.kernels.block_rows import (
    UNSPECIALISED,
    edge_biases,
    find_row,
    is_in_range,
    is_query,
    store_outputs,
)
from sparseattn_core.block_sparse.kernels.pooling import pool, valid_keys
from sparseattn_core.block_sparse.kernels.quantisation import KEY_TILE, quantise
from sparseattn_core.jit import cdiv, with_fast_launch


@triton.jit
def _products(q, k, key_scales, batch, head, start, scale):
    """For the key tile at `start`, and what turns them into logits. 8-bit keys have `key_scales`, and others None."""
    keys = k.load([batch, head, start, 0])
    keys = keys.reshape(keys.shape[2], keys.shape[3]).T
    if key_scales is None:
        products, logit_scale = tl.dot(q, keys), scale
    else:
        products = tl.dot(q, keys, out_dtype=tl.int32).to(tl.float32)
        logit_scale = scale * tl.load(key_scales + start // KEY_TILE)
    return products, logit_scale


@triton.jit
def _largest(products, scale):
    return (tl.max(products, 1, keep_dims=True) * scale).reshape(products.shape[0])


@triton.jit
def _accumulate(
    out, denominator, running_max, q, k, key_scales, v, batch, head, start, scale, bias, PASS: tl.constexpr
):
    """Add the key tile at `start` to the softmax. `bias` is one value for each key, or None."""
    logits, logit_scale = _products(q, k, key_scales, batch, head, start, scale)
    if bias is not None:
        logits, logit_scale = logits * logit_scale + bias[None, :], 1.0
    if PASS != "fixed":
        new_max = tl.maximum(running_max, _largest(logits, logit_scale))
        decay = tl.exp2(running_max - new_max)
        out, denominator, running_max = out * decay[:, None], denominator * decay, new_max
    weights = tl.exp2(logits * logit_scale - running_max[:, None])
    values = v.load([batch, head, start, 0])
    out = tl.dot(weights.to(values.dtype), values.reshape(values.shape[2], values.shape[3]), out)
    return out, denominator + tl.sum(weights, 1), running_max


@with_fast_launch
@triton.jit(do_not_specialize=UNSPECIALISED)
def _attention_kernel(
    q, k, v, pooled_k, pooled_v, query_scales, key_scales, pooled_scales, biases, bits, lists, counts, schedule,
    references, num_keys, key_mask, result, places, places_stride, corrections, out_of_range, num_heads, heads_per_mask,
    exact_items, rows, groups, seq_len, masked, mask_start, scale,
    BLOCK: tl.constexpr, COMPENSATION: tl.constexpr, HEAD_DIM: tl.constexpr, PASS: tl.constexpr,
    HAS_MASK: tl.constexpr, MASK_IN_BLOCKS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    if PASS == "repair":  # noqa: SIM102 (only this pass compiles the load)
        if tl.load(out_of_range + program) == 0:
            return
    masked_keys, key_end = key_range(num_keys, masked, seq_len)
    batch, head, first_query, row_list, kept, edge, pooled, bias_row, near = find_row(
        program, bits, lists, counts, schedule, references, num_heads, heads_per_mask, exact_items, rows, groups,
        seq_len, masked, masked_keys, BLOCK, COMPENSATION,
    )  # fmt: skip

    queries = q.load([batch, head, first_query, 0]).reshape(BLOCK, HEAD_DIM)
    if key_scales is not None:
        query = tl.minimum(first_query + tl.arange(0, BLOCK), seq_len - 1)
        scale *= tl.load(query_scales + (batch * num_heads + head).to(tl.int64) * seq_len + query)[:, None]
        key_scales += (batch * num_heads + head) * tl.cdiv(seq_len, KEY_TILE)
        pooled_scales += (batch * num_heads + head) * (groups // KEY_TILE)
    out, denominator = tl.zeros([BLOCK, HEAD_DIM], tl.float32), tl.zeros([BLOCK], tl.float32)
    if PASS == "fixed":
        products, near_scale = _products(queries, k, key_scales, batch, head, near // KEYS * KEYS, scale)
        running_max = _largest(products, near_scale)
    else:
        running_max = tl.full([BLOCK], -1e30, tl.float32)  # Finite, so that a tile with no valid key gives no NaN.
    lanes = tl.arange(0, KEYS)

    TILES: tl.constexpr = BLOCK // KEYS
    for step in range(kept * TILES):
        start, bias = tl.load(row_list + step // TILES) * BLOCK + step % TILES * KEYS, None
        if MASK_IN_BLOCKS:
            bias = tl.where(
                valid_keys(key_mask, batch, start + lanes, seq_len, mask_start, seq_len, True), 0.0, -math.inf
            )
        out, denominator, running_max = _accumulate(
            out, denominator, running_max, queries, k, key_scales, v, batch, head, start, scale, bias, PASS
        )

    for start in tl.range(tl.where(edge < key_end, edge // KEYS * KEYS, key_end), key_end, KEYS, num_stages=1):
        edge_bias = edge_biases(
            start + lanes, edge, first_query, key_mask, batch, key_end, masked, mask_start, COMPENSATION, HAS_MASK
        )
        out, denominator, running_max = _accumulate(
            out, denominator, running_max, queries, k, key_scales, v, batch, head, start, scale, edge_bias, PASS
        )

    if COMPENSATION != "none":
        for start in range(0, pooled, KEYS):
            log2 = tl.load(biases + bias_row.to(tl.int64) * groups + start + lanes)
            out, denominator, running_max = _accumulate(
                out, denominator, running_max, queries, pooled_k, pooled_scales, pooled_v, batch, head, start, scale,
                log2, PASS,
            )  # fmt: skip

    positions = first_query + tl.arange(0, BLOCK)
    out *= (1 / tl.where(denominator == 0, 1.0, denominator))[:, None]
    outputs, coordinates = (result, places, places_stride, corrections), tl.arange(0, HEAD_DIM)
    store_outputs(out, positions, coordinates, first_query, batch, head, outputs, num_heads, seq_len, masked, BLOCK)
    if PASS == "fixed":
        is_lost = is_query(positions, first_query, seq_len, masked) & ~is_in_range(denominator)
        tl.store(out_of_range + program, tl.max(is_lost.to(tl.int32), 0))


_tuned_kernel = triton.autotune(tiles.OTHER_TILES, key=["BLOCK", "HEAD_DIM"], cache_results=True)(_attention_kernel)


def hybrid_attention_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: tuple[Tensor, Tensor | None, Tensor | None],
    exact_tokens: int,
    key_mask: Tensor | None,
    places: Tensor | None,
    corrections: Tensor | None,
    centre: Tensor | None = None,
    pooled: tuple[Tensor, ...] | None = None,
    scale: float | None = None,
    *,
    block_size: int,
    group_size: int,
    compensation: str,
    on_hopper_kernel: bool | None = None,
) -> Tensor:
    """The kernels of `attend`. `mask` has the fields of a `BlockMask`.

    Given the keys' `centre`, queries and keys are multiplied in 8 bits. Only the check of Hopper's kernel gives
    `on_hopper_kernel`.
    """
    bits, references, num_keys = mask[0].contiguous(), *mask[1:]
    (batch, num_heads, seq_len, head_dim), (masks, _, blocks, _) = q.shape, bits.shape
    masked, (q, k, v) = seq_len - exact_tokens, map(tiles.aligned, (q, k, v))
    key_mask = None if key_mask is None else key_mask.contiguous()
    mask_start = seq_len if key_mask is None else seq_len - key_mask.shape[1]
    exact_programs = batch * num_heads * cdiv(exact_tokens, block_size)
    programs = exact_programs + batch * num_heads * blocks
    result, out_of_range = (
        q.new_empty(batch, seq_len, num_heads, head_dim),
        q.new_zeros(programs + 1, dtype=torch.int32),
    )
    with torch.cuda.device_of(q):
        if pooled is None and compensation != "none":
            pooled = pool(k, v, key_mask, masked, group_size)
        pooled_k, pooled_v, log2_counts = pooled or (k, v, None)
        is_disjoint = compensation == "disjoint"
        lists, counts, biases = list_blocks(
            bits, num_keys, log2_counts if is_disjoint else None, masked, block_size, group_size
        )
        query_scales = key_scales = pooled_scales = None
        if centre is not None:
            pooled_k, pooled_scales = quantise(pooled_k, cdiv(masked, group_size), centre)
            (q, query_scales), (k, key_scales) = quantise(q, seq_len, None), quantise(k, seq_len, centre)

        arguments = (
            biases if is_disjoint else log2_counts, bits, lists, counts, schedule_rows(counts), references, num_keys,
            key_mask, result, places, seq_len if places is not None and places.ndim == 2 else 0, corrections,
            out_of_range,
            num_heads, num_heads if masks > 1 else 0, exact_programs, masks * num_heads * blocks,
            pooled_k.shape[2] if pooled else 0, seq_len, masked, mask_start,
            math.log2(math.e) * (head_dim**-0.5 if scale is None else scale),
        )  # fmt: skip
        constants = {"COMPENSATION": compensation, "HAS_MASK": key_mask is not None}
        passes = ["running"] if v.dtype == torch.float16 else ["fixed", "repair"]
        is_usual = q.dtype == torch.bfloat16 and block_size == 128 and mask_start >= masked
        if on_hopper_kernel is None and is_usual:
            optional = references, num_keys, key_mask, places, corrections
            on_hopper_kernel = hopper_kernel_works(q.device, head_dim, compensation, *(x is not None for x in optional))
        if on_hopper_kernel:
            from sparseattn_core.block_sparse.kernels.hopper import fixed_pass

            fixed_pass((q, k, v, pooled_k, pooled_v), arguments, programs, **constants)
            passes.remove("fixed")

        is_hopper = tiles.is_hopper(q.device)
        tile = tiles.HOPPER_TILE if is_hopper else tiles.OTHER_TILES[0]
        for softmax_pass in passes:
            is_tuned = not is_hopper and softmax_pass != "repair"
            (_tuned_kernel if is_tuned else _attention_kernel)[(programs,)](
                tiles.token_descriptor(q, block_size),
                *(tiles.token_descriptor(x, tiles.KEYS) for x in (k, v, pooled_k, pooled_v)),
                query_scales, key_scales, pooled_scales, *arguments,
                **constants, BLOCK=block_size, HEAD_DIM=head_dim, PASS=softmax_pass, MASK_IN_BLOCKS=mask_start < masked,
                KEYS=tiles.KEYS, **{} if is_tuned else tile.all_kwargs(),
            )  # fmt: skip
    return result


@functools.cache
def hopper_kernel_works(device: torch.device, head_dim: int, compensation: str, *is_given: bool) -> bool:
    """Whether this variant of Hopper's kernel compiles, and agrees with the general kernel on a small ragged problem.

    Gluon is experimental, so any release of Triton may break it. Triton's interpreter can't run it at all.
    `is_given` says which optional tensors the variant has.
    """
    if not tiles.is_hopper(device) or triton.knobs.runtime.interpret:
        return False
    has_references, has_num_keys, has_key_mask, has_places, has_corrections = is_given
    (seq_len, exact_tokens), noise = (630, 0) if has_num_keys else (700, 70), torch.Generator(device).manual_seed(0)
    normal = functools.partial(torch.randn, generator=noise, device=device, dtype=torch.bfloat16)
    rows = torch.tensor([0b00001, 0b10110, 0b01100, 0b11111, 0b10001], dtype=torch.uint8, device=device)
    numbers = torch.arange(seq_len, dtype=torch.int32, device=device).flip(0)
    mask = (
        rows.view(1, 1, -1, 1).repeat(1, 2, 1, 1),
        numbers[:10] % 5 if has_references else None,
        numbers[0] - 30 if has_num_keys else None,
    )
    sizes: dict[str, Any] = {"block_size": 128, "group_size": 32, "compensation": compensation}
    q, k, v = normal(3, 2, 2, seq_len, head_dim)
    run = functools.partial(
        hybrid_attention_triton, q, k, v, mask, exact_tokens,
        normal(2, exact_tokens) < 0.5 if has_key_mask else None, numbers if has_places else None,
        normal(2, 2, 20, head_dim) / 8 if has_corrections else None, **sizes,
    )  # fmt: skip
    expected = run(on_hopper_kernel=False).float()
    try:
        found = run(on_hopper_kernel=True)
        if ((found - expected).norm(dim=-1) <= 0.03 * expected.norm(dim=-1)).all():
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
