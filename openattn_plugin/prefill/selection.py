"""Which blocks each row of a sparse prefill keeps. docs/methods.md has the method."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparseattn_core.backends import Backend
from sparseattn_core.block_sparse.blocks import count_blocks, split_blocks
from sparseattn_core.block_sparse.causal import BLOCK_SIZE
from sparseattn_core.precision import at_least_float32

DENSE_TOKENS = 128  # A prompt's last so many tokens are dense. Its question is usually among them.
# A block is kept from this score on. Past 32K tokens the least falls as each block's fair share does.
_LEAST_SCORE, _LEAST_OF_FAIR_SHARE = 0.003, 0.75
_STRIDE = 8  # One query in so many is sampled.


def sample_positions(start: int, end: int, device: torch.device) -> Tensor:
    """(rows, samples), for the queries from `start` to `end`. They stagger, since a table's lines may have 8 tokens."""
    per_row = BLOCK_SIZE // _STRIDE
    sample = torch.arange(start // BLOCK_SIZE * per_row, count_blocks(end, BLOCK_SIZE) * per_row, device=device)
    return (sample * _STRIDE + 5 * sample % _STRIDE).clamp(start, end - 1).view(-1, per_row)


def score_blocks(q: Tensor, k: Tensor, scale: float, backend: Backend) -> Tensor:
    """(heads, rows, blocks): the root mean square of a block's softmax mass, over a row's sampled queries.

    A mean would miss the block that only one query in a row looks for. `q` has the last keys' queries.
    """
    start = k.shape[1] - q.shape[1]
    positions = sample_positions(start, k.shape[1], q.device)
    q = q.index_select(1, positions.flatten() - start)
    if backend == "triton":
        from openattn_plugin.kernels.block_scores import score_blocks_triton

        return score_blocks_triton(q, k, positions, scale)
    k, scores = at_least_float32(k), []
    for n, queries in enumerate((at_least_float32(q) * scale).split(positions.shape[1], dim=1)):
        own_start = (start // BLOCK_SIZE + n) * BLOCK_SIZE
        keys = k[:, : own_start + BLOCK_SIZE]
        logits = (queries.reshape(len(k), -1, k.shape[2]) @ keys.mT).view(*queries.shape[:2], -1)
        is_later = torch.arange(own_start, keys.shape[1], device=k.device) > positions[n, :, None]
        logits[..., own_start:].masked_fill_(is_later, -torch.inf)
        masses = split_blocks(logits.softmax(-1), BLOCK_SIZE, -1).sum(-1)
        scores.append(F.pad(masses.square().mean(1).sqrt(), (0, len(positions) - 1 - n)))
    return torch.stack(scores, dim=1)


def keep_blocks(scores: Tensor, dense_from: int, density: float | None) -> Tensor:
    """The mask of `attend_causally`. Rows are dense from the one that has the position `dense_from`.

    A row keeps the first block, the one before its own, and those that reach the least score. Given a density, it
    keeps that share of its blocks instead, its own among them.
    """
    block = torch.arange(scores.shape[2], device=scores.device)
    row = block[len(block) - scores.shape[1] :, None]
    is_needed = (block == 0) | (block == row - 1) | (row >= dense_from // BLOCK_SIZE)
    if density is None:
        least = (_LEAST_OF_FAIR_SHARE / row).clamp(max=_LEAST_SCORE)
        return (is_needed | (scores >= least)) & (block < row)
    order = scores.where(~is_needed, 2).where(block < row, -1).argsort(descending=True, stable=True)
    is_among_best = (block + 1 < (density * (row + 1)).round()).expand_as(order)
    return (is_needed | is_among_best.scatter(2, order, is_among_best)) & (block < row)
