"""`sinksparse calibrate`."""

from collections.abc import Callable
from pathlib import Path

from rich.progress import Progress

from sinksparse_plugin.attention.call import format_grid
from sinksparse_plugin.calibration.statistics_file import StatisticsHeader
from sinksparse_plugin.cli.pipeline import Generator
from sinksparse_plugin.cli.processes import Processes
from sinksparse_plugin.cli.recipe import Recipe
from sinksparse_plugin.cli.validation import Validator, lowest_density
from sinksparse_plugin.integrations.diffusers.calibration import Calibration
from sinksparse_plugin.masks.calibrated import Masks
from sinksparse_plugin.masks.header import MasksHeader, Provenance
from sinksparse_plugin.settings import Settings
from sparseattn_core.artifacts import load_header
from sparseattn_core.backends import Backend
from sparseattn_core.cli import progress_bars, say
from sparseattn_core.devices import choose_device
from sparseattn_core.errors import InputError, MismatchError
from sparseattn_core.outputs import prepare_output, scratch_folder
from sparseattn_core.paths import expanded
from sparseattn_core.prompts import load_prompts


def run_calibration(
    recipe: Recipe, out: Path, statistics: Path | None, device: str | None, backend: Backend, add: bool, force: bool
) -> None:
    earlier = Masks.load(out) if add else None
    settings, prompts = Settings.from_preset(**recipe.method), load_prompts(recipe.prompts)
    held_out = _held_out_prompts(recipe, prompts)
    # No two generations share their noise.
    seeds, generation = list(range(len(prompts) * recipe.seeds)), recipe.inputs()
    provenance = Provenance(
        model=recipe.model, prompts=prompts, seeds=seeds, generation=generation, scheduler=recipe.scheduler
    )
    if earlier is not None:
        earlier.require_addable(settings, {})
        if settings != earlier.settings:
            raise InputError(f"{out} keeps its precision and its correction. Leave those out, or make another file.")
    prepare_output(out, force or add, recipe.prompts, recipe.test_prompts)
    checkpoint = expanded(statistics or out.with_name(f"{out.name}.unfinished"))
    if checkpoint.resolve() == expanded(out).resolve():
        raise InputError("--statistics and --out must be two files.")
    prepare_output(checkpoint, overwrite=True)
    finished = _finished_generations(checkpoint, settings, provenance)

    processes = Processes.join(choose_device(device))
    generator = Generator(recipe, processes.device)
    calibration = Calibration(generator.pipe, backend=backend, **settings.model_dump())
    if earlier is not None:
        earlier.require_addable(settings, calibration.fingerprints)
    if finished and processes.rank == 0:
        calibration.load_statistics(checkpoint)
        say(f"{checkpoint} has {finished} of the {len(seeds)} generations.")

    def check() -> None:
        if add and not force:  # The file is read each time, since another run may add to it meanwhile.
            _require_new_grids(out, calibration)

    with progress_bars() as bars:
        with scratch_folder(checkpoint.parent) as scratch:
            parts = processes.gather(scratch / "statistics")
            _observe(calibration, generator, provenance, finished, checkpoint, parts, processes, bars, check)
        processes.leave()
        if processes.rank:
            return
        masks = _checked_masks(recipe, calibration, provenance, generator, held_out, backend, bars)
    check()
    (Masks.load(out).with_grids_of(masks) if add else masks).save(out, overwrite=force or add)
    if statistics is None:
        checkpoint.unlink()
    say(f"Wrote {out}: preset {settings.preset}, density {masks.density:.3f}, from {len(seeds)} generations.")
    if (validation := masks.header.validation) is not None:
        say(validation)
        if validation.speed_up < 1.05:
            say("That is no gain: attention is too small a part of the work at this size, or this density is too high.")


def _require_new_grids(out: Path, calibration: Calibration) -> None:
    """Only a generation shows which grid a size has."""
    grids = {mask_set.grid for mask_set in load_header(out, MasksHeader).sets}
    if shared := grids & {grid for observer in calibration.observers.values() for grid in observer.by_grid}:
        grid = format_grid(min(shared))
        raise InputError(f"{out} has masks for this size, {grid}. Give another, or --force to replace them.")


def _observe(
    calibration: Calibration,
    generator: Generator,
    provenance: Provenance,
    finished: int,
    checkpoint: Path,
    parts: list[Path],
    processes: Processes,
    bars: Progress,
    check: Callable[[], None],
) -> None:
    """In each round every process takes a generation, and the first adds the others' statistics from their `parts`."""
    prompts, seeds = provenance.prompts, provenance.seeds
    for first in bars.track(range(finished, len(seeds), processes.size), description="Calibrating"):
        if (seed := first + processes.rank) < len(seeds):
            for observer in calibration.observers.values():
                observer.sample_from(seed)
                if processes.rank:
                    observer.by_grid.clear()
            with calibration:
                generator.run(prompts[seed % len(prompts)], seed, bars, "Steps", output_type="latent")
            check()
            if processes.rank:
                calibration.save_statistics(parts[processes.rank], overwrite=True)
        processes.wait()
        if processes.rank == 0:
            for part in parts[1 : len(seeds) - first]:
                calibration.add_statistics(part)
            so_far = provenance.model_copy(update={"seeds": seeds[: first + processes.size]})
            calibration.save_statistics(checkpoint, overwrite=True, provenance=so_far)
        processes.wait()


def _held_out_prompts(recipe: Recipe, prompts: list[str]) -> list[str]:
    if not recipe.checks:
        if recipe.target_psnr is not None:
            raise InputError("A target PSNR needs prompts to check on. Raise --checks.")
        return []
    held_out = [prompt for prompt in load_prompts(recipe.test_prompts) if prompt not in prompts]
    if not held_out:
        raise InputError(f"Every prompt of {recipe.test_prompts} is calibrated on. Give other --test-prompts.")
    return held_out[: recipe.checks]


def _finished_generations(checkpoint: Path, settings: Settings, provenance: Provenance) -> int:
    if not checkpoint.exists():
        return 0
    header = load_header(checkpoint, StatisticsHeader)
    done = len(header.provenance.seeds)
    wanted = {**settings.observed(), **dict(provenance), "seeds": provenance.seeds[:done]}
    for key, found in {**header.settings.observed(), **dict(header.provenance)}.items():
        if found != wanted[key]:
            raise MismatchError(
                f"{checkpoint} is from a calibration with other {key}. Run that one, or delete the file."
            )
    return done


def _checked_masks(
    recipe: Recipe,
    calibration: Calibration,
    provenance: Provenance,
    generator: Generator,
    held_out: list[str],
    backend: Backend,
    bars: Progress,
) -> Masks:
    if not held_out:
        return calibration.masks(recipe.density, recipe.tau, provenance=provenance)
    seeds = [len(provenance.seeds) + n for n in range(len(held_out))]
    validator = Validator(generator, held_out, seeds, {"backend": backend}, bars)

    def checked(density: float | None) -> Masks:
        masks = calibration.masks(density, recipe.tau, provenance=provenance)
        validation = validator.check(masks).model_copy(update={"target_psnr": recipe.target_psnr})
        masks.header = masks.header.model_copy(update={"validation": validation})
        return masks

    if recipe.target_psnr is None:
        return checked(recipe.density)
    tried: dict[float, Masks] = {}

    def psnr_at(density: float) -> float:
        validation = tried.setdefault(density, checked(density)).header.validation
        return validation.psnr if validation else 0

    return tried[lowest_density(recipe.target_psnr, psnr_at, "the statistics are kept for that run")]
