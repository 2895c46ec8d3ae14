"""`sinksparse demo`."""

from pathlib import Path

from sinksparse_plugin.cli.captions import side_by_side
from sinksparse_plugin.cli.evaluation.metrics import psnr
from sinksparse_plugin.cli.generate import find_masks
from sinksparse_plugin.cli.media import VIDEO_SUFFIXES, save_frames
from sinksparse_plugin.cli.pipeline import Generator
from sinksparse_plugin.cli.recipe import Recipe
from sinksparse_plugin.integrations.diffusers.api import apply
from sparseattn_core.cli import progress_bars, say
from sparseattn_core.devices import choose_device, describe
from sparseattn_core.outputs import prepare_output, require_suffix


def run_demo(out: Path, prompt: str, seed: int, device_name: str | None, force: bool) -> None:
    require_suffix(out, VIDEO_SUFFIXES)
    prepare_output(out, force)
    recipe, device = Recipe.load("small-wan", "sinksparse"), choose_device(device_name)
    generator, masks = Generator(recipe, device), find_masks(None, recipe.model, None)
    generator.compile()
    say(f"small-wan on {describe(device)}: {prompt}")
    with progress_bars() as bars:
        generator.warm_up(bars)
        dense, dense_seconds = generator.timed_frames(prompt, seed, bars, "Dense")
        with apply(generator.pipe, masks):
            generator.warm_up(bars)
        with apply(generator.pipe, masks) as run:
            sparse, sparse_seconds = generator.timed_frames(prompt, seed, bars, "Sparse")
    sparse_caption = f"Sparse, density {run.report().density:.2f}: {sparse_seconds:.1f} s"
    save_frames(side_by_side({f"Dense: {dense_seconds:.1f} s": dense, sparse_caption: sparse}), out, generator.fps)
    say(run.report())
    say(
        f"Dense {dense_seconds:.1f} s, sparse {sparse_seconds:.1f} s. PSNR against dense: {psnr(sparse, dense):.1f} dB."
    )
    say(f"Wrote {out}, with dense on the left and sparse on the right.")
