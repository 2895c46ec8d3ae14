"""Pictures of a masks file."""

from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from sinksparse_plugin.attention.call import format_grid
from sinksparse_plugin.masks.calibrated import Masks
from sparseattn_core.block_sparse.bits import unpack_bits

_EXACT, _POOLED = "#173f6b", "#e9eef4"


def plot_masks(masks: Masks, place: int, phase: int, layer: int, head: int) -> Figure:
    """Density by layer and head for each phase of one set, and then one mask."""
    mask_set, densities = masks.header.sets[place], masks.head_densities(place)
    figure = Figure(figsize=(max(2.4 * len(densities) + 1, 9), 12), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=[1, 2.4])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    panels, last = top.subplots(1, len(densities), squeeze=False)[0], bottom.subplots()
    for n, (axes, levels) in enumerate(zip(panels, mask_set.phases, strict=True)):
        image = axes.imshow(densities[n].numpy(), vmin=0, vmax=1, aspect="auto")
        noise = f"noise {levels.highest_noise:.2f} to {levels.lowest_noise:.2f}"
        title = f"Phase {n}: density {densities[n].mean():.2f}\n{noise}"
        axes.set(title=title, xlabel="head", ylabel="layer" if n == 0 else "")
        axes.locator_params(integer=True)
    panels[phase].add_patch(Rectangle((head - 0.5, layer - 0.5), 1, 1, fill=False, edgecolor="red", linewidth=2))
    top.colorbar(image, ax=panels, label="density: the share of blocks that are exact")
    bits, density = masks.bits[place][phase, layer, head], densities[phase, layer, head]
    last.imshow(unpack_bits(bits, len(bits)).numpy(), cmap=ListedColormap([_POOLED, _EXACT]), vmin=0, vmax=1)
    title = f"The mask in the red box: phase {phase}, layer {layer}, head {head}, density {density:.2f}"
    last.set(title=title, xlabel=f"key block, of {masks.settings.block_size} tokens", ylabel="query block")
    last.locator_params(integer=True)
    left_out = "left out" if masks.settings.compensation == "none" else "pooled"
    handles = [Patch(facecolor=colour, edgecolor="grey") for colour in (_EXACT, _POOLED)]
    last.legend(handles, ["exact", left_out], loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle(f"{mask_set.transformer} at {format_grid(mask_set.grid)} tokens", parse_math=False)
    return figure
