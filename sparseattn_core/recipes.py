"""YAML recipes: a model's id, how to run it, and the method's settings."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field
from ruamel.yaml import YAML, YAMLError

from sparseattn_core.bundled import bundled_folder, find_file
from sparseattn_core.errors import InputError
from sparseattn_core.schema import Schema
from sparseattn_core.text import read_text

DtypeName = Literal["bfloat16", "float16", "float32"]
_MOST_BYTES = 2**16


def given(**options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def _require_flat(value: Any) -> Any:
    """YAML's aliases can nest a few lines into billions of values."""
    if any(isinstance(item, list | tuple | dict) for item in (value if isinstance(value, list | tuple) else [value])):
        raise ValueError("a setting is one value, or a list of numbers")
    return value


class BaseRecipe(Schema):
    path_keys: ClassVar[tuple[str, ...]] = ("model", "prompts")  # These may name a file beside the recipe.

    model: str
    prompts: str
    dtype: DtypeName = "bfloat16"
    method: dict[str, Annotated[Any, AfterValidator(_require_flat)]] = Field(default_factory=dict)

    def _with(self, **changes: Any) -> Self:
        return self.parse({**self.model_dump(), **changes}, "Options")

    def with_options(self, **options: Any) -> Self:
        """Command-line options override the recipe. Those left out are None."""
        return self._with(**given(**options))

    def with_method(self, **settings: Any) -> Self:
        return self._with(method={**self.method, **given(**settings)})

    @classmethod
    def load(cls, name_or_path: str | Path, plugin: str) -> Self:
        path = find_file(name_or_path, bundled_folder("configs") / plugin, ".yaml")
        text = read_text(path, _MOST_BYTES)
        try:
            # YAML 1.2, in which `yes` is text, 0160 is 160, and a repeated key is an error.
            values = YAML(typ="safe", pure=True).load(text)
        except (YAMLError, ValueError, TypeError, RecursionError) as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
            where = f"{path}, line {mark.line + 1}," if mark else path
            raise InputError(f"{where} is not valid YAML: {' '.join(problem.split())[:200]}.") from None
        recipe = cls.parse(values, str(path))
        beside = {key: path.parent / getattr(recipe, key) for key in cls.path_keys if getattr(recipe, key)}
        return recipe.model_copy(update={key: str(file) for key, file in beside.items() if os.path.exists(file)})

    @classmethod
    def choose(cls, model: str | None, config: str | None, plugin: str) -> Self:
        """The recipe for a command's `--model` and `--config`. A model with a bundled recipe gets that recipe."""
        if config is not None:
            recipe = cls.load(config, plugin)
            return recipe if model is None else recipe.model_copy(update={"model": model})
        if model is None:
            raise InputError("Name the model with --model, or a recipe with --config.")
        bundled = (cls.load(file, plugin) for file in sorted((bundled_folder("configs") / plugin).glob("*.yaml")))
        return next((recipe for recipe in bundled if recipe.model == model), cls.parse({"model": model}, "--model"))
