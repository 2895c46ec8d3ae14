"""The options of `sinksparse`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from sparseattn_core import cli
from sparseattn_core.errors import InputError
from sparseattn_core.paths import expanded

if TYPE_CHECKING:
    from sinksparse_plugin.cli.recipe import Recipe
    from sinksparse_plugin.masks.header import MasksHeader

app = cli.make_app("Training-free sparse attention for diffusion transformers.")

Height = Annotated[int | None, Option(help="In pixels. Default: the recipe's.")]
Width = Annotated[int | None, Option(help="In pixels. Default: the recipe's.")]
Frames = Annotated[int | None, Option(help="Of a video. Default: the recipe's.")]
Steps = Annotated[int | None, Option(help="Denoising steps. Default: the recipe's.")]
Guidance = Annotated[float | None, Option(help="The guidance scale. Default: the recipe's.")]
Guidance2 = Annotated[float | None, Option("--guidance-2", help="The guidance scale of Wan2.2's second expert.")]
NegativePrompt = Annotated[str | None, Option(help='Default: the recipe\'s. "" is none.')]
Lora = Annotated[str | None, Option(help="A LoRA's file, folder or Hub id. It needs peft.")]
InputImage = Annotated[str | None, Option(help="The picture that an image-to-video pipeline starts from.")]
Preset = Annotated[Literal["default", "paper"] | None, Option(help="The method's settings as a whole.")]
BlockSize = Annotated[int | None, Option(help="Tokens in a block. The kernels take 64 and 128.")]
GroupSize = Annotated[int | None, Option(help="Tokens in a pooled group. Default: a quarter of a block.")]
Int8 = Annotated[bool | None, Option("--int8-qk/--no-int8-qk", help="Multiply queries and keys in 8 bits.")]
Precision = Annotated[
    Literal["auto", "16bit", "8bit"] | None, Option(help="Of attention's products. Default: the masks', or auto.")
]
Fp8Linear = Annotated[
    bool | None, Option("--fp8-linear/--no-fp8-linear", help="Run the blocks' linear layers in FP8. It needs torchao.")
]
Correction = Annotated[
    bool | None, Option("--correction/--no-correction", help="Correct by mean queries. Default: the preset's.")
]
Compile = Annotated[bool | None, Option("--compile/--no-compile", help="Compile the blocks on CUDA. Default: yes.")]
Seed = Annotated[int, Option(min=0, max=2**62)]
MasksFile = Annotated[str | None, Option(help="A file or hf://owner/repo/file. Embedded models have their own.")]
Density = Annotated[
    float | None, Option(help="With no masks: the share of blocks to select at run time. Default: 0.15.")
]
AllowOtherWeights = Annotated[
    bool, Option("--allow-other-weights", help="Accept masks of another checkpoint of the same shape.")
]


def _rounding(precision: str | None, int8_qk: bool | None) -> dict[str, Any]:
    """Either option replaces both settings. Giving both is refused here, before a model loads."""
    from sinksparse_plugin.attention.options import Options

    return Options.parse({"precision": precision, "int8_qk": int8_qk}, "The options").rounding()


def _choose_recipe(model: str | None, config: str | None, masks: "MasksHeader | None", *options: Any) -> "Recipe":
    """The generation's `options` come first, then --config, then what the masks were made at, then --model's recipe."""
    from sinksparse_plugin.cli.recipe import Generation, Recipe

    recipe, keywords = (
        Recipe.choose(model, config, "sinksparse"),
        dict(zip(Generation.model_fields, options, strict=True)),
    )
    if masks is not None:
        recipe = recipe.with_calibrated(masks.provenance_for(keywords), is_overriding=config is None)
    return recipe.with_generation(**keywords)


@app.command()
def calibrate(
    out: Annotated[Path, Option(help="The masks file to write.")],
    model: cli.ModelOption = None,
    config: cli.ConfigOption = None,
    prompts: cli.PromptsOption = None,
    preset: Preset = None,
    density: Annotated[float | None, Option(help="The share of blocks to keep. Default: 0.3.")] = None,
    tau: Annotated[float | None, Option(help="The share of the scores to cover, in place of a density.")] = None,
    target_psnr: Annotated[float | None, Option(help="Find the lowest density that reaches this, in dB.")] = None,
    statistics: Annotated[
        Path | None, Option(help="Keep the statistics in this file. With it, another density needs no new calibration.")
    ] = None,
    test_prompts: Annotated[str | None, Option(help="Prompts to check the masks on. Default: the recipe's.")] = None,
    checks: Annotated[int | None, Option(help="How many of them, each dense and sparse. Default: 2.")] = None,
    block_size: BlockSize = None,
    group_size: GroupSize = None,
    seeds: Annotated[int | None, Option(help="Generations of each prompt. Default: the recipe's, or 1.")] = None,
    height: Height = None,
    width: Width = None,
    frames: Frames = None,
    steps: Steps = None,
    guidance: Guidance = None,
    guidance_2: Guidance2 = None,
    negative_prompt: NegativePrompt = None,
    lora: Lora = None,
    image: InputImage = None,
    precision: Precision = None,
    int8_qk: Int8 = None,
    fp8_linear: Fp8Linear = None,
    correction: Correction = None,
    compiles: Compile = None,
    device: cli.DeviceOption = None,
    backend: cli.BackendOption = "auto",
    add: Annotated[bool, Option("--add", help="Add this size to the masks that are in --out.")] = False,
    force: cli.ForceOption = False,
) -> None:
    """Generate a prompt set dense, write masks for the model at that size, and check them on other prompts."""
    from sinksparse_plugin.cli.calibrate import run_calibration
    from sinksparse_plugin.masks.header import MasksHeader
    from sparseattn_core.artifacts import load_header

    earlier = load_header(out, MasksHeader) if add else None
    recipe = _choose_recipe(model, config, earlier, height, width, frames, steps, guidance, guidance_2, negative_prompt)
    if earlier is not None:
        recipe = recipe.with_method_of(earlier)
    recipe = recipe.with_method(
        preset=preset,
        block_size=block_size,
        group_size=group_size,
        correction=correction,
        **_rounding(precision, int8_qk),
    )
    recipe = recipe.with_sparsity(density, tau, target_psnr)
    recipe = recipe.with_options(
        prompts=prompts,
        seeds=seeds,
        test_prompts=test_prompts,
        checks=checks,
        compile=compiles,
        lora=lora,
        image=image,
        fp8_linear=fp8_linear,
    )
    run_calibration(recipe, out, statistics, device, backend, add, force)


@app.command()
def generate(
    prompt: Annotated[str, Option()],
    out: Annotated[Path, Option(help="A video (.mp4, .gif) or an image (.png, .jpg, .webp).")],
    model: cli.ModelOption = None,
    config: cli.ConfigOption = None,
    masks: MasksFile = None,
    density: Density = None,
    dense: Annotated[bool, Option("--dense", help="Run dense at the same settings, for comparison.")] = False,
    dense_first_steps: Annotated[int, Option(min=0, help="So many first steps stay dense.")] = 0,
    dense_last_steps: Annotated[int, Option(min=0, help="So many last steps stay dense.")] = 0,
    dense_layer: Annotated[list[int] | None, Option(help="A layer that stays dense; repeatable.")] = None,
    seed: Seed = 0,
    height: Height = None,
    width: Width = None,
    frames: Frames = None,
    steps: Steps = None,
    guidance: Guidance = None,
    guidance_2: Guidance2 = None,
    negative_prompt: NegativePrompt = None,
    lora: Lora = None,
    image: InputImage = None,
    precision: Precision = None,
    int8_qk: Int8 = None,
    fp8_linear: Fp8Linear = None,
    compiles: Compile = None,
    allow_other_weights: AllowOtherWeights = False,
    device: cli.DeviceOption = None,
    backend: cli.BackendOption = "auto",
    force: cli.ForceOption = False,
) -> None:
    """Generate one video or image with sparse attention."""
    from sinksparse_plugin.cli.generate import find_masks, run_generation

    _rounding(precision, int8_qk)
    found = None if dense and masks is None else find_masks(masks, model, config, density)
    generation = height, width, frames, steps, guidance, guidance_2, negative_prompt
    recipe = _choose_recipe(model, config, found.header if found else None, *generation)
    options: dict[str, Any] = {
        "backend": backend,
        "precision": precision,
        "int8_qk": int8_qk,
        "allow_other_weights": allow_other_weights,
    }
    options |= {"dense_first_steps": dense_first_steps, "dense_last_steps": dense_last_steps}
    options |= {"masks": found, "density": density, "dense_layers": dense_layer or ()}
    run_generation(
        recipe.with_options(compile=compiles, lora=lora, image=image, fp8_linear=fp8_linear),
        prompt,
        seed,
        out,
        None if dense else options,
        device,
        force,
    )


@app.command()
def evaluate(
    out: Annotated[Path, Option(help="The folder for the results, the page and the outputs.")] = Path(
        "outputs/evaluation"
    ),
    model: cli.ModelOption = None,
    config: cli.ConfigOption = None,
    masks: MasksFile = None,
    density: Density = None,
    prompts: cli.PromptsOption = None,
    seed: Annotated[int, Option(min=0, max=2**62, help="Of the first prompt. Each later one takes the next.")] = 1000,
    target_psnr: Annotated[
        float | None, Option(help="With no masks: find the lowest density that reaches this, in dB.")
    ] = None,
    lpips: Annotated[bool, Option("--lpips", help="Add LPIPS, which needs torchvision.")] = False,
    vbench: Annotated[bool, Option("--vbench", help="Score both sets of videos with VBench.")] = False,
    vbench_env: Annotated[Path, Option(help="VBench's environment, from `make vbench`.")] = Path(".venv-vbench"),
    dimension: Annotated[list[str] | None, Option(help="Of VBench; repeatable. Default: all seven.")] = None,
    height: Height = None,
    width: Width = None,
    frames: Frames = None,
    steps: Steps = None,
    guidance: Guidance = None,
    guidance_2: Guidance2 = None,
    negative_prompt: NegativePrompt = None,
    lora: Lora = None,
    image: InputImage = None,
    precision: Precision = None,
    int8_qk: Int8 = None,
    fp8_linear: Fp8Linear = None,
    compiles: Compile = None,
    allow_other_weights: AllowOtherWeights = False,
    device: cli.DeviceOption = None,
    backend: cli.BackendOption = "auto",
    force: cli.ForceOption = False,
    json: cli.JsonOption = False,
) -> None:
    """Generate a prompt set dense and sparse on the same seeds, and compare them."""
    from sinksparse_plugin.cli.evaluate import Evaluation
    from sinksparse_plugin.cli.evaluation.vbench import DIMENSIONS
    from sinksparse_plugin.cli.generate import find_masks

    _rounding(precision, int8_qk)
    if target_psnr is not None and (masks is not None or density is not None):
        raise InputError("--target-psnr chooses the density itself. Leave --masks and --density out.")
    found = find_masks(masks, model, config, density) if target_psnr is None else None
    generation = height, width, frames, steps, guidance, guidance_2, negative_prompt
    recipe = _choose_recipe(model, config, found.header if found else None, *generation)
    recipe = recipe.with_options(test_prompts=prompts, compile=compiles, lora=lora, image=image, fp8_linear=fp8_linear)
    dimensions = dimension or list(DIMENSIONS if vbench else ())
    options = {
        "backend": backend,
        "precision": precision,
        "int8_qk": int8_qk,
        "allow_other_weights": allow_other_weights,
        "density": density,
    }
    Evaluation(recipe, found, expanded(out), seed, lpips, vbench_env, dimensions, options, target_psnr).run(
        device, force, json
    )


@app.command()
def inspect(
    file: Annotated[str, Argument(help="A masks file, or hf://owner/repo/file.")],
    plot: Annotated[Path | None, Option(help="Draw the densities and one mask in this .png, .svg or .pdf.")] = None,
    mask_set: Annotated[int, Option("--set", min=0, help="The transformer and grid to draw.")] = 0,
    phase: Annotated[int, Option(min=0, help="Of the mask to draw.")] = 0,
    layer: Annotated[int, Option(min=0, help="Of the mask to draw.")] = 0,
    head: Annotated[int, Option(min=0, help="Of the mask to draw.")] = 0,
    force: cli.ForceOption = False,
    json: cli.JsonOption = False,
) -> None:
    """Show a masks file's settings, provenance, densities and check."""
    from sinksparse_plugin.cli.inspect import print_masks, save_plot
    from sinksparse_plugin.masks.calibrated import Masks

    masks = Masks.load(file)
    if plot is not None:
        save_plot(masks, plot, mask_set, phase, layer, head, force)
    print_masks(masks, json)


@app.command()
def demo(
    out: Annotated[Path, Option(help="A .gif or .mp4, with dense on the left.")] = Path("outputs/sinksparse-demo.gif"),
    prompt: Annotated[str, Option()] = "a cat, the camera pans right, a blue ball falls",
    seed: Seed = 100,
    device: cli.DeviceOption = None,
    force: cli.ForceOption = False,
) -> None:
    """Generate one clip dense and sparse with the embedded small-wan, and compare them."""
    from sinksparse_plugin.cli.demo import run_demo

    run_demo(out, prompt, seed, device, force)


@app.command()
def bench(
    shape: Annotated[
        list[str] | None, Option(help="wan-1.3b, z-image, z-image-1024, wan-14b or small-wan; repeatable.")
    ] = None,
    part: Annotated[
        Literal["all", "operator", "selection", "call", "transformer"], Option(help="What to time.")
    ] = "all",
    density: Annotated[list[float] | None, Option(help="Repeatable. Default: 0.3.")] = None,
    preset: Preset = None,
    block_size: BlockSize = None,
    group_size: GroupSize = None,
    precision: Precision = None,
    int8_qk: Int8 = None,
    fp8_linear: Fp8Linear = None,
    correction: Correction = None,
    compiles: Compile = None,
    device: cli.DeviceOption = None,
    json: cli.JsonOption = False,
) -> None:
    """Time the operator and whole transformer calls against dense, with random weights."""
    from sinksparse_plugin.cli.bench import run_bench
    from sparseattn_core.recipes import given

    method = given(
        preset=preset,
        block_size=block_size,
        group_size=group_size,
        correction=correction,
        **_rounding(precision, int8_qk),
    )
    run_bench(shape or [], density or [], part, method, compiles is not False, bool(fp8_linear), device, json)


def main() -> None:
    cli.run_app(app)
