"""The options of `openattn`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from sparseattn_core import cli

app = cli.make_app("Training-free sparse decoding for language models.")


def _parse_budget(text: str) -> float | str:
    try:
        return text if text == "adaptive" else float(text)
    except ValueError:
        raise BadParameter(f"{text!r} is neither a share of the tokens nor 'adaptive'.") from None


def _budget_option(help: str) -> Any:
    return Option(parser=_parse_budget, metavar="SHARE|adaptive", help=help)


Budget = Annotated[Any, _budget_option("The share of tokens to read. Default: adaptive, where that is faster.")]
Prefill = Annotated[
    Literal["auto", "dense", "sparse"] | None, Option(help="How a prompt is read. auto keeps an index dense.")
]
Preset = Annotated[Literal["default", "paper"] | None, Option(help="The method's settings as a whole.")]
Presets = Annotated[list[str] | None, Option(help="default or paper; repeatable.")]
GeometryFile = Annotated[str | None, Option(help="A file from `openattn calibrate`. Default: the recipe's, if any.")]


@app.command()
def calibrate(
    out: Annotated[Path, Option(help="The geometry file to write.")],
    model: cli.ModelOption = None,
    config: cli.ConfigOption = None,
    prompts: cli.PromptsOption = None,
    device: cli.DeviceOption = None,
    force: cli.ForceOption = False,
) -> None:
    """Read a prompt set, and write the model's static query geometry."""
    from openattn_plugin.cli.calibrate import run_calibration
    from openattn_plugin.cli.recipe import Recipe

    run_calibration(Recipe.choose(model, config, "openattn").with_options(prompts=prompts), out, device, force)


@app.command()
def index(
    document: Annotated[Path, Option(help="A text file.")],
    out: Annotated[Path, Option(help="The index file to write.")],
    model: cli.ModelOption = None,
    config: cli.ConfigOption = None,
    geometry: GeometryFile = None,
    budget: Budget = None,
    prefill: Prefill = None,
    preset: Preset = None,
    device: cli.DeviceOption = None,
    backend: cli.BackendOption = "auto",
    force: cli.ForceOption = False,
) -> None:
    """Read a document once, and write its keys, values and cluster index."""
    from openattn_plugin.cli.index import run_indexing
    from openattn_plugin.cli.recipe import Recipe

    recipe = Recipe.choose(model, config, "openattn").with_method(preset=preset)
    recipe = recipe.with_options(geometry=geometry, budget=budget, prefill=prefill)
    run_indexing(recipe, document, out, device, backend, force)


@app.command()
def generate(
    prompt: Annotated[str, Option()],
    model: cli.ModelOption = None,
    config: cli.ConfigOption = None,
    document: Annotated[Path | None, Option(help="A text file that comes before the prompt.")] = None,
    index: Annotated[str | None, Option(help="A file from `openattn index`, in place of a document.")] = None,
    geometry: GeometryFile = None,
    budget: Budget = None,
    prefill: Prefill = None,
    preset: Preset = None,
    max_new_tokens: Annotated[int | None, Option(help="Default: the recipe's, or 256.")] = None,
    thinking: Annotated[bool | None, Option(help="Let a model such as Qwen3 think first. Default: no.")] = None,
    device: cli.DeviceOption = None,
    backend: cli.BackendOption = "auto",
    compile: Annotated[bool, Option(help="On CUDA, compile the decode steps and replay them from graphs.")] = True,
) -> None:
    """Answer a prompt greedily, with sparse decoding."""
    from openattn_plugin.cli.generate import run_generation
    from openattn_plugin.cli.recipe import Recipe

    recipe = Recipe.choose(model, config, "openattn").with_method(preset=preset)
    recipe = recipe.with_options(geometry=geometry, budget=budget, prefill=prefill)
    recipe = recipe.with_options(max_new_tokens=max_new_tokens, thinking=thinking)
    run_generation(recipe, prompt, document, index, device, backend, compile)


@app.command()
def evaluate(
    model: cli.ModelOption = None,
    config: cli.ConfigOption = None,
    text: Annotated[list[Path] | None, Option(help="A text file to measure divergence on; repeatable.")] = None,
    task: Annotated[
        list[str] | None, Option(help="lookup, a RULER task, hard or ruler; repeatable. Default: lookup, if no text.")
    ] = None,
    budget: Annotated[list[Any] | None, _budget_option("Repeatable. Default: adaptive.")] = None,
    prefill: Prefill = None,
    preset: Presets = None,
    context: Annotated[int, Option(min=32, help="The tokens of each document.")] = 7000,
    tokens: Annotated[int, Option(min=1, help="The tokens that are compared after each text's context.")] = 256,
    documents: Annotated[int, Option(min=1, max=500, help="For each task.")] = 4,
    questions: Annotated[int, Option(min=1, help="On each document, where the task has so many.")] = 25,
    sparse_questions: Annotated[bool, Option("--sparse-questions", help="Read the questions sparsely too.")] = False,
    geometry: GeometryFile = None,
    out: Annotated[Path, Option(help="The folder for the results. A run resumes from it.")] = Path("outputs/openattn"),
    device: cli.DeviceOption = None,
    backend: cli.BackendOption = "auto",
    force: cli.ForceOption = False,
    json: cli.JsonOption = False,
) -> None:
    """Compare sparse decoding with dense: divergence on your texts, and accuracy on retrieval tasks."""
    from openattn_plugin.cli.evaluate import Evaluation, methods_of
    from openattn_plugin.cli.recipe import Recipe

    recipe = Recipe.choose(model, config, "openattn").with_options(geometry=geometry, prefill=prefill)
    evaluation = Evaluation(
        recipe, out, text or [], task or [], context, tokens, documents, questions, sparse_questions
    )
    budgets = budget or [recipe.budget or "adaptive"]
    evaluation.run(methods_of(recipe, preset or [], budgets, backend), device, force, json)


@app.command()
def inspect(
    file: Annotated[str, Argument(help="A geometry or an index, or hf://owner/repo/file.")],
    plot: Annotated[Path | None, Option(help="Draw the cluster sizes, or the spectra, in this picture.")] = None,
    force: cli.ForceOption = False,
    json: cli.JsonOption = False,
) -> None:
    """Print a file's settings and where it came from."""
    from openattn_plugin.cli.inspect import run_inspection

    run_inspection(file, plot, force, json)


@app.command()
def demo(
    budget: Annotated[float, Option(help="The share of the cached tokens to read.")] = 0.03,
    device: cli.DeviceOption = None,
) -> None:
    """Download SmolLM2-135M, and answer questions on a long text dense and sparse."""
    from openattn_plugin.cli.demo import run_demo

    run_demo(budget, device)


@app.command()
def bench(
    shape: Annotated[
        list[str] | None, Option(help="BATCHxTOKENS, such as 8x128K; repeatable. Default: suits the device.")
    ] = None,
    part: Annotated[Literal["all", "step", "build", "generate"], Option(help="What to time.")] = "all",
    budget: Annotated[Any, _budget_option("The share of tokens to read.")] = "adaptive",
    preset: Presets = None,
    static: Annotated[bool, Option(help="Also time stock's static cache, which takes minutes to compile.")] = True,
    recording: Annotated[
        Path | None, Option(help="Tensors recorded from SmolLM2. They are made if the file isn't there.")
    ] = None,
    device: cli.DeviceOption = None,
    json: cli.JsonOption = False,
) -> None:
    """Time one layer's decode step, the building of its index, and generate(), at Llama-3.1-8B's shape."""
    from openattn_plugin.cli.bench import run_bench

    run_bench(shape, part, budget, preset or ["default"], static, recording, device, json)


def main() -> None:
    cli.run_app(app)
