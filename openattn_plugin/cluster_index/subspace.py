"""The leading eigenvectors of many small matrices."""

import torch
from torch import Tensor

_ROUNDS = 12
_BATCHED_SIZE = 32  # On CUDA, torch 2.11's eigh takes larger matrices one at a time.


def leading_eigenpairs(moments: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Values (..., rank) and vectors (..., size, rank) of positive semi-definite matrices, the largest first."""
    # A query that overflowed must not stop the solver, since dense attention would go on.
    matrices = (moments if moments.is_cuda else moments.cpu()).double().nan_to_num(0, 0, 0)
    values, vectors = iterate_subspace(matrices, rank) if moments.is_cuda else torch.linalg.eigh(matrices)
    return values.flip(-1)[..., :rank].clamp(min=0).to(moments), vectors.flip(-1)[..., :rank].to(moments)


def iterate_subspace(matrices: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """At least `rank` leading pairs, the largest last, by subspace iteration: every step is one batched call."""
    diagonal = matrices.diagonal(dim1=-2, dim2=-1)
    identity = torch.eye(diagonal.shape[-1], dtype=matrices.dtype, device=matrices.device)
    # The ridge keeps the Cholesky factor sound, and moves no eigenvector.
    ridged = matrices / diagonal.sum(-1).clamp(min=1e-30)[..., None, None] + 1e-5 * identity
    size = max(min(4 * rank, _BATCHED_SIZE), rank)
    rows = identity[diagonal.topk(min(size, len(identity))).indices]
    for _ in range(_ROUNDS // 2 if size >= 4 * rank else _ROUNDS):  # With so many to spare, they settle sooner.
        rows = rows @ ridged
        rows = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(rows @ rows.mT).L, rows, upper=False)
    values, rotation = torch.linalg.eigh(rows @ matrices @ rows.mT)
    return values, rows.mT @ rotation
