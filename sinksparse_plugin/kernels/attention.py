"""Hybrid attention in one running softmax.

Bound by the tensor cores. A program takes one block of queries of one head through three loops:

1. the whole blocks that its row keeps, with no bounds and no bias, which is nearly all of the work;
2. the edge: a short last block, if kept, and the exact tokens, which follow it;
3. the pooled groups, each with the log of its count as a bias.

Programs start in the order of the mask's schedule. Logits are in base 2.

Tracking each query's largest logit takes a third of the loop's instructions. bfloat16 weights have float32's range, so
the "fixed" pass measures logits from the largest among the query's neighbours, and never rescales. The "repair" pass
then redoes, with a running maximum, any tile that left the range. float16 takes one "running" pass. On Hopper,
`hopper.py` has a faster "fixed" pass for the usual settings.
"""

import functools
import math
import warnings
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from sinksparse_plugin.kernels import tiles
from sinksparse_plugin.kernels.block_lists import disjoint_biases, list_blocks
from sinksparse_plugin.kernels.block_mask import BlockMask
from sinksparse_plugin.kernels.pooling import Pooled, pool, real_keys
from sinksparse_plugin.kernels.rounding import KEY_TILE, round_rows
from sinksparse_plugin.kernels.rows import edge_biases, find_row, is_in_range, is_query
from sparseattn_core.jit import with_fp_fusion

if TYPE_CHECKING:
    from sinksparse_plugin.ops.pattern import Pattern


@triton.jit
def _products(q, k, steps, batch, head, start, scale):
    """For the key tile at `start`, and what turns them into logits. 8-bit keys have `steps`, and others None."""
    keys = k.load([batch, head, start, 0])
    keys = keys.reshape(keys.shape[2], keys.shape[3]).T
    if steps is None:
        products, own_scale = tl.dot(q, keys), scale
    else:
        products = tl.dot(q, keys, out_dtype=tl.int32).to(tl.float32)
        own_scale = scale * tl.load(steps + start // KEY_TILE)
    return products, own_scale


@triton.jit
def _largest(products, scale):
    return (tl.max(products, 1, keep_dims=True) * scale).reshape(products.shape[0])


@triton.jit
def _accumulate(out, total, peak, q, k, steps, v, batch, head, start, scale, bias, PASS: tl.constexpr):
    """Add the key tile at `start` to the softmax. `bias` is one value for each key, or None."""
    logits, own_scale = _products(q, k, steps, batch, head, start, scale)
    if bias is not None:
        logits, own_scale = logits * own_scale + bias[None, :], 1.0
    if PASS != "fixed":
        new_peak = tl.maximum(peak, _largest(logits, own_scale))
        decay = tl.exp2(peak - new_peak)
        out, total, peak = out * decay[:, None], total * decay, new_peak
    weights = tl.exp2(logits * own_scale - peak[:, None])
    values = v.load([batch, head, start, 0])
    out = tl.dot(weights.to(values.dtype), values.reshape(values.shape[2], values.shape[3]), out)
    return out, total + tl.sum(weights, 1), peak


@with_fp_fusion
@triton.jit(do_not_specialize=["tokens", "masked", "mask_start", "heads", "heads_per_mask", "exact_programs", "rows"])
def _attention_kernel(
    q, k, v, pooled_k, pooled_v, query_steps, steps, pooled_steps, biases, bits, lists, counts, schedule,
    key_mask, places, result, out_of_range, heads, heads_per_mask, exact_programs, rows, groups,
    tokens, masked, mask_start, scale,
    BLOCK: tl.constexpr, COMPENSATION: tl.constexpr, HEAD: tl.constexpr, PASS: tl.constexpr,
    HAS_MASK: tl.constexpr, MASK_IN_BLOCKS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    if PASS == "repair":  # noqa: SIM102 (only this pass compiles the load)
        if tl.load(out_of_range + program) == 0:
            return
    batch, head, first_query, row_list, kept, edge, pooled, bias_row = find_row(
        program, bits, lists, counts, schedule, heads, heads_per_mask, exact_programs, rows, groups, tokens, masked,
        BLOCK, COMPENSATION,
    )  # fmt: skip

    queries = q.load([batch, head, first_query, 0]).reshape(BLOCK, HEAD)
    if steps is not None:
        query = tl.minimum(first_query + tl.arange(0, BLOCK), tokens - 1)
        scale *= tl.load(query_steps + (batch * heads + head).to(tl.int64) * tokens + query)[:, None]
        steps += (batch * heads + head) * tl.cdiv(tokens, KEY_TILE)
        pooled_steps += (batch * heads + head) * (groups // KEY_TILE)
    out, total = tl.zeros([BLOCK, HEAD], tl.float32), tl.zeros([BLOCK], tl.float32)
    if PASS == "fixed":
        near, near_scale = _products(queries, k, steps, batch, head, first_query // KEYS * KEYS, scale)
        peak = _largest(near, near_scale)
    else:
        peak = tl.full([BLOCK], -1e30, tl.float32)  # Finite, so that a tile with no real key gives no NaN.
    lanes = tl.arange(0, KEYS)

    TILES: tl.constexpr = BLOCK // KEYS
    for step in range(kept * TILES):
        start, bias = tl.load(row_list + step // TILES) * BLOCK + step % TILES * KEYS, None
        if MASK_IN_BLOCKS:
            bias = tl.where(real_keys(key_mask, batch, start + lanes, tokens, mask_start, tokens, True), 0.0, -math.inf)
        out, total, peak = _accumulate(out, total, peak, queries, k, steps, v, batch, head, start, scale, bias, PASS)

    for start in tl.range(tl.where(edge < tokens, edge // KEYS * KEYS, tokens), tokens, KEYS, num_stages=1):
        edge_bias = edge_biases(
            start + lanes, edge, first_query, key_mask, batch, tokens, masked, mask_start, COMPENSATION, HAS_MASK
        )
        out, total, peak = _accumulate(
            out, total, peak, queries, k, steps, v, batch, head, start, scale, edge_bias, PASS
        )

    if COMPENSATION != "none":
        for start in range(0, pooled, KEYS):
            log2 = tl.load(biases + bias_row.to(tl.int64) * groups + start + lanes)
            out, total, peak = _accumulate(
                out, total, peak, queries, pooled_k, pooled_steps, pooled_v, batch, head, start, scale, log2, PASS
            )

    positions = first_query + tl.arange(0, BLOCK)
    is_stored = is_query(positions, first_query, tokens, masked)
    if places is not None:
        positions = tl.load(places + positions, is_stored)
    offsets = ((batch.to(tl.int64) * tokens + positions[:, None]) * heads + head) * HEAD + tl.arange(0, HEAD)
    tl.store(result + offsets, out * (1 / tl.where(total == 0, 1.0, total))[:, None], is_stored[:, None])
    if PASS == "fixed":
        tl.store(out_of_range + program, tl.max((is_stored & ~is_in_range(total)).to(tl.int32), 0))


_tuned_kernel = triton.autotune(tiles.OTHER_TILES, key=["BLOCK", "HEAD"], cache_results=True)(_attention_kernel)


def hybrid_attention_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockMask,
    pattern: "Pattern",
    exact_tokens: int,
    key_mask: Tensor | None,
    places: Tensor | None,
    centre: Tensor | None,
    pooled: Pooled | None = None,
    on_hopper_kernel: bool | None = None,
) -> Tensor:
    """(batch, tokens, heads, head size), with each token's output at its place.

    8-bit keys are rounded about `centre`. It pools unless given `pooled`. Only the check of Hopper's kernel gives
    `on_hopper_kernel`.
    """
    (batch, heads, tokens, size), (masks, _, blocks, _) = q.shape, mask.bits.shape
    masked, (q, k, v) = tokens - exact_tokens, map(tiles.aligned, (q, k, v))
    key_mask = None if key_mask is None else key_mask.contiguous()
    mask_start = tokens if key_mask is None else tokens - key_mask.shape[1]
    exact_programs = batch * heads * triton.cdiv(exact_tokens, pattern.block_size)
    programs = exact_programs + batch * heads * blocks
    result, out_of_range = q.new_empty(batch, tokens, heads, size), q.new_zeros(programs + 1, dtype=torch.int32)
    with torch.cuda.device_of(q):
        lists, counts = list_blocks(mask.bits, masked // pattern.block_size)
        if pooled is None and pattern.compensation != "none":
            pooled = pool(k, v, key_mask, masked, pattern.group_size)
        pooled_k, pooled_v, biases = pooled or (k, v, None)
        if pooled and pattern.compensation == "disjoint":
            biases = disjoint_biases(mask.bits, pooled.log2_counts, pattern.block_size // pattern.group_size)
        query_steps = steps = pooled_steps = None
        if pattern.int8_qk:
            pooled_k, pooled_steps = round_rows(pooled_k, triton.cdiv(masked, pattern.group_size), centre)
            (q, query_steps), (k, steps) = round_rows(q, tokens, None), round_rows(k, tokens, centre)

        arguments = (
            biases, mask.bits, lists, counts, mask.schedule, key_mask, places, result, out_of_range,
            heads, heads if masks > 1 else 0, exact_programs, masks * heads * blocks,
            pooled_k.shape[2] if pooled else 0, tokens, masked, mask_start, math.log2(math.e) / math.sqrt(size),
        )  # fmt: skip
        constants = {"COMPENSATION": pattern.compensation, "HAS_MASK": key_mask is not None}
        passes = ["running"] if v.dtype == torch.float16 else ["fixed", "repair"]
        is_usual = q.dtype == torch.bfloat16 and pattern.block_size == 128 and mask_start >= masked
        if on_hopper_kernel is None and is_usual:
            on_hopper_kernel = hopper_kernel_works(q.device, size, pattern, key_mask is not None, places is not None)
        if on_hopper_kernel:
            from sinksparse_plugin.kernels.hopper import fixed_pass

            fixed_pass((q, k, v, pooled_k, pooled_v), arguments, programs, **constants)
            passes.remove("fixed")

        is_hopper = tiles.is_hopper(q.device)
        tile = tiles.HOPPER_TILE if is_hopper else tiles.OTHER_TILES[0]
        for softmax_pass in passes:
            is_tuned = not is_hopper and softmax_pass != "repair"
            (_tuned_kernel if is_tuned else _attention_kernel)[(programs,)](
                tiles.row_descriptor(q, pattern.block_size),
                *(tiles.row_descriptor(x, tiles.KEYS) for x in (k, v, pooled_k, pooled_v)),
                query_steps, steps, pooled_steps, *arguments,
                **constants, BLOCK=pattern.block_size, HEAD=size, PASS=softmax_pass, MASK_IN_BLOCKS=mask_start < masked,
                KEYS=tiles.KEYS, **{} if is_tuned else tile.all_kwargs(),
            )  # fmt: skip
    return result


@functools.cache
def hopper_kernel_works(
    device: torch.device, size: int, pattern: "Pattern", has_key_mask: bool, has_places: bool
) -> bool:
    """Whether this variant of Hopper's kernel compiles, and agrees with the general kernel on a small ragged problem.

    Gluon is experimental, so any release of Triton may break it. Triton's interpreter can't run it at all.
    """
    if not tiles.is_hopper(device) or triton.knobs.runtime.interpret:
        return False
    tokens, exact_tokens, noise = 700, 70, torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, tokens, size, generator=noise, device=device, dtype=torch.bfloat16)
    rows = torch.tensor([0b00001, 0b10110, 0b01100, 0b11111, 0b10001], dtype=torch.uint8, device=device)
    key_mask = torch.rand(2, exact_tokens, generator=noise, device=device) < 0.7 if has_key_mask else None
    places = torch.arange(tokens, device=device).flip(0) if has_places else None
    problem = (
        q,
        k,
        v,
        BlockMask(rows.view(1, 1, -1, 1).expand(1, 2, -1, 1)),
        pattern,
        exact_tokens,
        key_mask,
        places,
        None,
    )
    expected = hybrid_attention_triton(*problem, on_hopper_kernel=False).float()
    try:
        found = hybrid_attention_triton(*problem, on_hopper_kernel=True)
        if ((found - expected).norm(dim=-1) <= 0.03 * expected.norm(dim=-1)).all():
            return True
        cause = "its results differ from the general kernel's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Importing and compiling fail with errors of many types.
        cause = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
    message = f"Sink-Sparse takes its general kernel, a fifth slower. Hopper's fails under Triton {triton.__version__}"
    warnings.warn(f"{message}: {cause}", stacklevel=1)
    return False
