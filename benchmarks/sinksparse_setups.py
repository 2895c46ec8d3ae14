"""A whole call with no masks in other set-ups than the headline's, on ten layers of Wan2.1-1.3B. It needs a GPU.

python -m benchmarks.sinksparse_setups [SETUP...]
"""

import json
from dataclasses import asdict, replace
from typing import Annotated, Any

import torch
import typer
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

from sinksparse_plugin import Settings
from sinksparse_plugin.cli.timing.call import time_call
from sinksparse_plugin.cli.timing.shapes import SHAPES, Shape


class _UnknownProcessor(WanAttnProcessor):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)


class _WithUnknownProcessor(Shape):
    def random_model(self, *arguments: Any) -> tuple[Any, tuple[Any, ...]]:
        model, inputs = super().random_model(*arguments)
        model.set_attn_processor({key: _UnknownProcessor() for key in model.attn_processors})
        return model, inputs


_SHAPE = replace(SHAPES["wan-1.3b"], layers=10)
_SETUPS: dict[str, dict[str, Any]] = {
    "usual": {},
    "float16": {"dtype": torch.float16},
    "heads-of-64": {"shape": replace(_SHAPE, heads=24, head_dim=64)},
    "batch-of-2": {"batch": 2},
    "general-processor": {"shape": _WithUnknownProcessor(**asdict(_SHAPE))},
}


def main(setups: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    usual = {"shape": _SHAPE, "dtype": torch.bfloat16, "device": torch.device("cuda"), "density": 0.15}
    for name in setups or _SETUPS:
        torch.compiler.reset()
        timing = time_call(**usual | _SETUPS[name], settings=Settings.from_preset(), compiles=True, fp8_linear=False)
        times = {key: round(x, 1) for key, x in timing.milliseconds.items()}
        print(json.dumps({"set-up": name, "precision": timing.precision} | times), flush=True)


if __name__ == "__main__":
    typer.run(main)
