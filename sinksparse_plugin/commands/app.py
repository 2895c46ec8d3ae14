"""The options of `sinksparse`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from sparseattn_core import cli

app = cli.make_app("Training-free sparse attention for Wan2.1 and Z-Image.")

Height = Annotated[int | None, Option(help="In pixels. Default: the recipe's.")]
Width = Annotated[int | None, Option(help="In pixels. Default: the recipe's.")]
Frames = Annotated[int | None, Option(help="Of a video. Default: the recipe's.")]
Steps = Annotated[int | None, Option(help="Denoising steps. Default: the recipe's.")]
Guidance = Annotated[float | None, Option(help="The guidance scale. Default: the recipe's.")]
Preset = Annotated[Literal["default", "paper"] | None, Option(help="The method's settings as a whole.")]
BlockSize = Annotated[int | None, Option(help="Tokens in a block. The kernels take 64 and 128.")]
GroupSize = Annotated[int | None, Option(help="Tokens in a pooled group. Default: a quarter of a block.")]
Seed = Annotated[int, Option(min=0, max=2**63 - 1)]


@app.command()
def calibrate(
    out: Annotated[Path, Option(help="The masks file to write.")],
    model: cli.ModelOption = None,
    config: cli.ConfigOption = None,
    prompts: cli.PromptsOption = None,
    preset: Preset = None,
    density: Annotated[float | None, Option(help="The share of blocks to keep. Default: 0.3.")] = None,
    tau: Annotated[float | None, Option(help="The share of each row's mass to cover, in place of a density.")] = None,
    block_size: BlockSize = None,
    group_size: GroupSize = None,
    seeds: Annotated[int | None, Option(help="Generations of each prompt. Default: the recipe's, or 1.")] = None,
    height: Height = None,
    width: Width = None,
    frames: Frames = None,
    steps: Steps = None,
    guidance: Guidance = None,
    device: cli.DeviceOption = None,
    backend: cli.BackendOption = "auto",
    force: cli.ForceOption = False,
) -> None:
    """Generate a prompt set dense, and write masks for the model at that size."""
    from sinksparse_plugin.commands.calibrate import run_calibration
    from sinksparse_plugin.commands.recipe import Recipe

    recipe = Recipe.choose(model, config, "sinksparse").with_generation(height, width, frames, steps, guidance)
    recipe = recipe.with_method(preset, block_size, group_size).with_calibration(prompts, seeds, density, tau)
    run_calibration(recipe, out, device, backend, force)


@app.command()
def generate(
    prompt: Annotated[str, Option()],
    out: Annotated[Path, Option(help="A video (.mp4, .gif) or an image (.png, .jpg, .webp).")],
    model: cli.ModelOption = None,
    config: cli.ConfigOption = None,
    masks: Annotated[str | None, Option(help="A file or hf://owner/repo/file. Embedded models have their own.")] = None,
    dense: Annotated[bool, Option("--dense", help="Use no masks, for comparison.")] = False,
    seed: Seed = 0,
    height: Height = None,
    width: Width = None,
    frames: Frames = None,
    steps: Steps = None,
    guidance: Guidance = None,
    allow_other_weights: Annotated[
        bool, Option("--allow-other-weights", help="Accept masks of another checkpoint of the same shape.")
    ] = False,
    device: cli.DeviceOption = None,
    backend: cli.BackendOption = "auto",
    force: cli.ForceOption = False,
) -> None:
    """Generate one video or image with sparse attention."""
    from sinksparse_plugin.commands.generate import find_masks, run_generation
    from sinksparse_plugin.commands.recipe import Recipe

    recipe = Recipe.choose(model, config, "sinksparse")
    found = None if dense else find_masks(masks, recipe)
    if found is not None and config is None:
        recipe = recipe.with_size_of(found.header.provenance.generation)
    recipe = recipe.with_generation(height, width, frames, steps, guidance)
    run_generation(recipe, found, prompt, seed, out, allow_other_weights, device, backend, force)


@app.command()
def demo(
    out: Annotated[Path, Option(help="A .gif or .mp4, with dense on the left.")] = Path("outputs/sinksparse-demo.gif"),
    prompt: Annotated[str, Option()] = "a cat, the camera pans right, a blue ball falls",
    seed: Seed = 100,
    device: cli.DeviceOption = None,
    force: cli.ForceOption = False,
) -> None:
    """Generate one clip dense and sparse with the embedded small-wan, and compare them."""
    from sinksparse_plugin.commands.demo import run_demo

    run_demo(out, prompt, seed, device, force)


@app.command()
def bench(
    shape: Annotated[
        list[str] | None, Option(help="wan-1.3b, z-image, wan-14b or small-wan; repeatable. Default: suits the device.")
    ] = None,
    part: Annotated[Literal["all", "operator", "transformer"], Option(help="What to time.")] = "all",
    density: float = 0.3,
    preset: Preset = None,
    block_size: BlockSize = None,
    group_size: GroupSize = None,
    device: cli.DeviceOption = None,
    json: cli.JsonOption = False,
) -> None:
    """Time the operator and whole transformer calls against dense, with random weights."""
    from sinksparse_plugin.commands.bench import run_bench

    method = {"preset": preset, "block_size": block_size, "group_size": group_size}
    run_bench(shape, part, density, {key: value for key, value in method.items() if value is not None}, device, json)


def main() -> None:
    cli.run_app(app)
