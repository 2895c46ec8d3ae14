"""`sinksparse generate`."""

from pathlib import Path
from typing import Any

from sinksparse_plugin.cli.media import IMAGE_SUFFIXES, VIDEO_SUFFIXES, save_frames
from sinksparse_plugin.cli.pipeline import Generator
from sinksparse_plugin.cli.recipe import Recipe
from sinksparse_plugin.integrations.diffusers.api import apply
from sinksparse_plugin.masks.calibrated import Masks
from sinksparse_plugin.small_models import SMALL_MODELS
from sparseattn_core.bundled import bundled_folder
from sparseattn_core.cli import progress_bars, say
from sparseattn_core.devices import choose_device
from sparseattn_core.errors import InputError
from sparseattn_core.outputs import prepare_output, require_suffix
from sparseattn_core.schema import require_share
from sparseattn_core.text import require_unicode


def find_masks(source: str | None, model: str | None, config: str | None, density: float | None = None) -> Masks | None:
    """The file's, or an embedded model's own unless a density is given. With None, blocks are selected at run time."""
    if density is not None:
        require_share("density", density)
        if source is not None:
            raise InputError("Masks have their own density. Give --masks or --density, not both.")
    if source is not None:
        return Masks.load(source)
    recipe = Recipe.choose(model, config, "sinksparse")
    if density is None and recipe.model in SMALL_MODELS:
        return Masks.load(bundled_folder("calibration_masks") / f"{recipe.model}.safetensors")
    return None


def run_generation(
    recipe: Recipe,
    prompt: str,
    seed: int,
    out: Path,
    options: dict[str, Any] | None,
    device_name: str | None,
    force: bool,
) -> None:
    """`options` are for `apply`. With None the generation is dense."""
    require_unicode(prompt, "The prompt")
    require_unicode(recipe.generation.negative_prompt or "", "The negative prompt")
    require_suffix(out, VIDEO_SUFFIXES + IMAGE_SUFFIXES)
    prepare_output(out, force)
    device = choose_device(device_name)
    generator = Generator(recipe, device)
    require_suffix(out, VIDEO_SUFFIXES if generator.has_frames else IMAGE_SUFFIXES)
    generator.compile()
    run = None if options is None else apply(generator.pipe, **options)
    with progress_bars() as bars:
        frames, sound, seconds = generator.timed_output(prompt, seed, bars, "Generating")
    save_frames(frames, out, generator.fps, sound)
    if run:
        say(run.report())
    used = {name: value for name, value in generator.settings().items() if name != "negative_prompt"} | recipe.scheduler
    say(f"Wrote {out} in {seconds:.1f} s, with {', '.join(f'{name} {value}' for name, value in used.items())}.")
