"""`sinksparse calibrate`."""

from pathlib import Path

from sinksparse_plugin.calibration import Calibration, check_sparsity
from sinksparse_plugin.commands.pipeline import Generator
from sinksparse_plugin.commands.recipe import Recipe
from sinksparse_plugin.masks import Provenance
from sinksparse_plugin.settings import Settings
from sparseattn_core.backends import Backend
from sparseattn_core.cli import progress_bars, say
from sparseattn_core.devices import choose_device
from sparseattn_core.outputs import prepare_output
from sparseattn_core.prompts import load_prompts


def run_calibration(recipe: Recipe, out: Path, device: str | None, backend: Backend, force: bool) -> None:
    check_sparsity(recipe.density, recipe.tau)
    settings = Settings.from_preset(**recipe.method)
    prompts = load_prompts(recipe.prompts)
    prepare_output(out, force)
    generator = Generator(recipe, choose_device(device))

    # No two generations share their noise.
    runs = list(enumerate(prompts * recipe.seeds))
    with Calibration(generator.pipe, backend=backend, **settings.model_dump()) as calibration, progress_bars() as bars:
        for seed, prompt in bars.track(runs, description="Calibrating"):
            generator.run(prompt, seed, bars, "Steps", output_type="latent")
    seeds = [seed for seed, _ in runs]
    provenance = Provenance(model=recipe.model, prompts=prompts, seeds=seeds, generation=recipe.generation.keywords())
    masks = calibration.masks(recipe.density, recipe.tau, provenance=provenance)
    masks.save(out, overwrite=force)
    say(f"Wrote {out}: preset {settings.preset}, density {masks.density:.3f}, from {len(runs)} generations.")
