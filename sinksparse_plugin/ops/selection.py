"""Choosing blocks from their scores."""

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
