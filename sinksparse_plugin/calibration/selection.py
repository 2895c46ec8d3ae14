"""Choosing blocks from their scores."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from sparseattn_core.errors import InputError
from sparseattn_core.schema import require_share


def _mass_ranked_above(mass: Tensor) -> tuple[Tensor, Tensor]:
    """For each block, the mass of those that rank above it in its row, and the row's sum. Lower indices win ties."""
    mass = mass.cpu().double()
    if not (mass.isfinite().all() and (mass >= 0).all()):
        raise InputError("Block mass must be finite and not negative.")
    ranked, order = mass.sort(dim=-1, descending=True, stable=True)
    covered = F.pad(ranked.cumsum(-1), (1, 0))
    if not (covered[..., -1] > 0).all():
        raise InputError("A row of the block mass sums to zero, so nothing would be kept in it.")
    return torch.empty_like(mass).scatter_(-1, order, covered[..., :-1]), covered[..., -1:]


def covering_mask(mass: Tensor, tau: float = 0.85) -> Tensor:
    """In each row, the fewest blocks whose mass reaches `tau` times the row's sum. bool, in the shape of `mass`."""
    require_share("tau", tau)
    above, total = _mass_ranked_above(mass)
    return (above < tau * total).to(mass.device)


def covering_mask_at_density(mass: Tensor, density: float) -> Tensor:
    """The covering mask of `mass` (layers, ..., blocks) at the one τ that keeps `density` of all its blocks."""
    require_share("density", density)
    # A block is kept once 1 - τ falls below this. Near zero, where τ is crowded, float32 still tells values apart.
    uncovered = torch.empty(mass.shape)
    for layer, layer_mass in enumerate(mass):
        above, total = _mass_ranked_above(layer_mass)
        uncovered[layer] = 1 - above / total
    dropped = min(round((1 - density) * mass.numel()), mass.numel() - 1)
    return (uncovered >= uncovered.flatten().kthvalue(dropped + 1).values).to(mass.device)


def best_blocks(scores: Tensor, density: float | None = None, tau: float | None = None) -> Iterator[Tensor]:
    """Layer by layer, the diagonal and the blocks above one threshold for all of `scores` (layers, heads, n, n).

    The threshold keeps `density` of the blocks, or covers `tau` of the scores off the diagonal. Lower indices win
    ties. It is found from two histograms of the scores' bits, since a sort would need several copies of them.
    """
    is_diagonal = torch.eye(scores.shape[-1], dtype=torch.bool)

    def bits_of(layer: Tensor) -> Tensor:
        return layer.float().abs().view(torch.int32).masked_fill(is_diagonal, -1)

    def histogram(high_half: int | None) -> Tensor:
        counts = torch.zeros(2**16, dtype=torch.float64)
        for bits in map(bits_of, scores):
            bits = bits[bits >= 0] if high_half is None else bits[bits >> 16 == high_half]
            weights = None if tau is None else bits.view(torch.float32).double()
            counts += (bits >> 16 if high_half is None else bits & 0xFFFF).bincount(weights, 2**16)
        return counts

    def cut(counts: Tensor, wanted: float) -> tuple[int, float]:
        """The highest bin that is needed to reach `wanted`, and how much is wanted of it."""
        above = counts.flip(0).cumsum(0).flip(0) - counts
        place = int((above < wanted).byte().argmax()) if wanted > 0 else 2**15 - 1
        return place, wanted - float(above[place])

    coarse = histogram(None)
    off_diagonal = round((density or 0) * scores.numel()) - scores[..., 0].numel()
    high_half, wanted = cut(coarse, off_diagonal if tau is None else tau * float(coarse.sum()))
    low_half, wanted = cut(histogram(high_half), wanted)
    threshold, ties = high_half << 16 | low_half, wanted if tau is None else scores.numel()
    for bits in map(bits_of, scores):
        is_tied = bits == threshold
        yield is_diagonal | (bits > threshold) | (is_tied & (is_tied.flatten().cumsum(0).view_as(bits) <= int(ties)))
        ties -= int(is_tied.sum())
