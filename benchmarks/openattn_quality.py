"""What `openattn evaluate` measures, with more methods beside ours: the rivals, and `paper` without its proxies.

python -m benchmarks.openattn_quality MODEL FOLDER --text FILE --default 0.03 --paper 0.03 --rivals 0.08

It shares the folder's measurements with `openattn evaluate`. Lists of budgets and of sizes are separated by commas.
"""

from pathlib import Path

import typer

from benchmarks.openattn_rivals import rivals_at
from openattn_plugin.cli.evaluate import Evaluation, methods_of
from openattn_plugin.cli.recipe import Recipe


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",") if number]


def main(
    model: str,
    folder: Path,
    text: list[Path] | None = None,
    task: list[str] | None = None,
    default: str = "",
    paper: str = "",
    without_proxies: str = "",
    rivals: str = "",
    context: int = 7000,
    documents: int = 4,
    questions: int = 25,
) -> None:
    recipe, methods = Recipe.choose(model, None, "openattn"), []
    for name, budgets, own in (
        ("default", default, recipe),
        ("paper", paper, recipe.with_method(preset="paper")),
        ("paper, no proxies", without_proxies, recipe.with_method(preset="paper", proxies=False)),
    ):
        methods += [methods_of(own, [], [budget], "auto")[0]._replace(name=name) for budget in _numbers(budgets)]
    evaluation = Evaluation(recipe, folder, text or [], task or [], context, 256, documents, questions, False)
    evaluation.run(methods + rivals_at(_numbers(rivals)), None, force=True, as_json=False)


if __name__ == "__main__":
    typer.run(main)
