"""For both attention kernels: which row of blocks a work item takes, what it attends to, and where its output goes."""

import math

import triton
import triton.language as tl

from sparseattn_core.block_sparse.kernels import constants
from sparseattn_core.block_sparse.kernels.block_lists import is_kept
from sparseattn_core.block_sparse.kernels.pooling import valid_keys

# Denominators within these bounds lost nothing to underflow, and left float32 room for the values that they weigh.
_MIN_DENOMINATOR = tl.constexpr(2.0**-60)
_MAX_DENOMINATOR = tl.constexpr(2.0**80)
# The kernels' numbers that change with the size. Triton would compile again for some of their values.
UNSPECIALISED = [
    "places_stride",
    "num_heads",
    "heads_per_mask",
    "exact_items",
    "rows",
    "seq_len",
    "masked",
    "mask_start",
]
_GROUPS = tl.constexpr(constants.GROUPS_IN_BLOCK)


@triton.jit
def find_row(
    work_item, bits, lists, counts, schedule, references, num_heads, heads_per_mask, exact_items, rows, groups,
    seq_len, masked, masked_keys,
    BLOCK: tl.constexpr, COMPENSATION: tl.constexpr, IS_CAUSAL: tl.constexpr,
):  # fmt: skip
    """Its batch, head and first query, its list of whole blocks and their number, the first key of its edge, the
    groups that it pools, its row of their biases, and the first of the keys that its logits are measured from."""
    # The exact queries come first: they have the longest rows, and must not be what the launch ends on.
    is_exact, scheduled = work_item < exact_items, tl.maximum(work_item - exact_items, 0)
    place = tl.where(is_exact, work_item, scheduled // rows * rows + tl.load(schedule + scheduled % rows))
    blocks = tl.cdiv(masked, BLOCK)
    num_rows = tl.where(is_exact, tl.cdiv(seq_len - masked, BLOCK), blocks)
    first_query = tl.where(is_exact, masked, 0) + place % num_rows * BLOCK
    head, batch = place // num_rows % num_heads, place // num_rows // num_heads
    row = tl.where(is_exact, blocks, place % num_rows)
    mask_head = (batch * heads_per_mask + head).to(tl.int64)
    row_bits = bits + (mask_head * blocks + row) * tl.cdiv(blocks, 8)
    list_row = mask_head * (blocks + 1) + row
    kept = tl.load(counts + list_row)
    keeps_last_block = is_exact | (is_kept(row_bits, (masked_keys - 1) // BLOCK, row < blocks) != 0)
    edge = tl.where(keeps_last_block, masked_keys // BLOCK * BLOCK, masked_keys)
    pools_nothing, bias_row = is_exact, batch
    if COMPENSATION == "disjoint":
        pools_nothing, bias_row = is_exact | (keeps_last_block & (kept == masked_keys // BLOCK)), place
    near = first_query
    if references is not None:
        near = tl.where(is_exact, near, tl.load(references + mask_head * blocks + tl.minimum(row, blocks - 1)) * BLOCK)
    num_pooled = tl.where(pools_nothing, 0, groups)
    if IS_CAUSAL:  # The edge is the row's own block, and only the blocks before it can be pooled.
        edge, num_pooled = first_query, tl.where(kept == row, 0, row * _GROUPS)
    return batch, head, first_query, lists + list_row * blocks, kept, edge, num_pooled, bias_row, near


@triton.jit
def edge_biases(
    keys, edge, first_query, key_mask, batch, seq_len, masked, mask_start,
    COMPENSATION: tl.constexpr, HAS_MASK: tl.constexpr,
):  # fmt: skip
    is_seen = valid_keys(key_mask, batch, keys, seq_len, mask_start, seq_len, HAS_MASK)
    biases = tl.where(is_seen & (keys >= edge), 0.0, -math.inf)
    if COMPENSATION == "paper":  # It counts every token twice, and an exact token is a group of its own.
        biases += tl.where((keys >= masked) & (first_query < masked), 1.0, 0.0)
    return biases


@triton.jit
def is_query(positions, first_query, seq_len, masked):
    return positions < tl.where(first_query < masked, masked, seq_len)


@triton.jit
def store_outputs(
    out, positions, coordinates, first_query, batch, head, outputs, num_heads, seq_len, masked, BLOCK: tl.constexpr
):
    """Add the values' centre and the corrections to `out` (queries, head dim), and store each query at its place."""
    result, places, places_stride, corrections, centres = outputs
    HEAD_DIM: tl.constexpr = out.shape[1]
    is_stored, place = is_query(positions, first_query, seq_len, masked), positions
    if places is not None:
        place = tl.load(places + head * places_stride + positions, is_stored, other=-1)
        is_stored = place >= 0
    if centres is not None:
        out += tl.load(centres + (2 * (batch * num_heads + head) + 1) * HEAD_DIM + coordinates)[None, :]
    if corrections is not None:
        group = (batch * num_heads + head).to(tl.int64) * tl.cdiv(masked, BLOCK) * _GROUPS + positions // (
            BLOCK // _GROUPS
        )
        added = tl.load(
            corrections + group[:, None] * HEAD_DIM + coordinates[None, :], (positions < masked)[:, None], other=0.0
        )
        out += added
    offsets = ((batch.to(tl.int64) * seq_len + place[:, None]) * num_heads + head) * HEAD_DIM + coordinates[None, :]
    tl.store(result + offsets, out, is_stored[:, None])


@triton.jit
def is_in_range(denominator):
    return (denominator > _MIN_DENOMINATOR) & (denominator < _MAX_DENOMINATOR)
