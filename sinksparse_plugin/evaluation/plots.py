"""Pictures of a masks file."""

from matplotlib.figure import Figure

from sinksparse_plugin.adapters.base import format_grid
from sinksparse_plugin.kernels.bits import unpack_bits
from sinksparse_plugin.masks import Masks


def plot_masks(masks: Masks, place: int, phase: int, layer: int, head: int) -> Figure:
    """Density by layer and head for each phase of one set, and then one mask."""
    mask_set, densities = masks.header.sets[place], masks.head_densities(place)
    figure = Figure(figsize=(2.6 * len(densities) + 5, 4.5), layout="constrained")
    *panels, last = figure.subplots(1, len(densities) + 1, width_ratios=[1] * len(densities) + [1.8])
    for n, (axes, own) in enumerate(zip(panels, mask_set.phases, strict=True)):
        image = axes.imshow(densities[n].numpy(), vmin=0, vmax=1, aspect="auto")
        title = f"Phase {n}: density {densities[n].mean():.2f}\nnoise {own.highest_noise:.2f} to {own.lowest_noise:.2f}"
        axes.set(title=title, xlabel="head", ylabel="layer" if n == 0 else "")
        axes.locator_params(integer=True)
    figure.colorbar(image, ax=panels, label="density")
    bits = masks.bits[place][phase, layer, head]
    last.imshow(unpack_bits(bits, len(bits)).numpy(), cmap="Greys", vmin=0, vmax=1, interpolation="nearest")
    last.set(title=f"Phase {phase}, layer {layer}, head {head}", xlabel="key block", ylabel="query block")
    figure.suptitle(f"{mask_set.transformer} at {format_grid(mask_set.grid)} tokens", parse_math=False)
    return figure
