"""Masks of any size whose layers, heads and rows are as unequal as calibrated ones."""

import torch
from torch import Tensor

from sinksparse_plugin.masks.calibrated import Masks
from sparseattn_core.block_sparse.bits import pack_bits, unpack_bits
from sparseattn_core.bundled import bundled_folder


def unequal_masks(layers: int, heads: int, blocks: int, density: float, device: torch.device) -> Tensor:
    """Bits (layers, heads, blocks, bytes).

    Each head takes the row densities of one of small-wan's, from any phase and layer, and all are scaled to `density`.
    A row keeps random blocks, which is harder on the cache than a real row's neighbours.
    """
    bits = Masks.load(bundled_folder("calibration_masks") / "small-wan.safetensors").bits[0]
    known = unpack_bits(bits, bits.shape[3]).float().mean(-1).flatten(0, 2)
    known = known[known.mean(1).argsort()]
    # Evenly from the sparsest head to the densest, so that a few heads are as unequal as many.
    chosen = (2 * torch.randperm(layers * heads) + 1) * len(known) // (2 * layers * heads)
    rows = known[chosen][:, torch.arange(blocks) * known.shape[1] // blocks].view(layers, heads, blocks, 1)
    for _ in range(50):  # What a row can't take goes to the others.
        rows = (rows * density / rows.mean()).clamp(1 / blocks, 1)
    kept = (rows * blocks).round().to(device)
    return torch.stack(
        [pack_bits(torch.rand(heads, blocks, blocks, device=device).argsort(-1) < counts) for counts in kept]
    )
