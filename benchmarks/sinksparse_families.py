"""The general processor on two layers of three families, at their real widths and with random weights. It needs a GPU.

python -m benchmarks.sinksparse_families [--no-compile]

The prediction is the stock call's time, with each long attention's time replaced by that of `sparse_attention` on the
same inputs. So what the measured speed-up lacks of it is the processor's own cost.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import typer
from torch import Tensor
from torch.overrides import TorchFunctionMode

import sinksparse_plugin as sinksparse
from sinksparse_plugin.attention.padding import padding_of
from sparseattn_core.devices import describe, median_seconds, require_close

_LONG = 30_000


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _prompt_mask(length: int) -> Tensor:
    return torch.arange(length)[None] < 100


def hunyuan_video() -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """480p and 81 frames: 33,390 tokens, and 1,985 of text that are mostly padding."""
    text = _normal(1, 1000, 3584), _prompt_mask(1000), None, _normal(1, 256, 1472), _prompt_mask(256)
    inputs = _normal(1, 65, 21, 30, 53), _normal(1).abs(), *text, 0 * _normal(1, 729, 1152)
    return diffusers.HunyuanVideo15Transformer3DModel(num_layers=2), inputs, {}


def ltx_2() -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """1920×1088 and 121 frames: 32,640 tokens."""
    text, grid = _normal(1, 1024, 3840), {"num_frames": 16, "height": 34, "width": 60, "audio_num_frames": 126}
    inputs = _normal(1, 32_640, 128), _normal(1, 126, 128), text, text, torch.tensor([500.0])
    return diffusers.LTX2VideoTransformer3DModel(num_layers=2), inputs, grid


def flux() -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """2816²: 30,976 tokens, and 512 of text."""
    positions = F.pad(torch.cartesian_prod(torch.arange(176.0), torch.arange(176.0)), (1, 0))
    inputs = _normal(1, 176**2, 64), _normal(1, 512, 4096), _normal(1, 768), torch.tensor([0.5])
    return (
        diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1),
        (*inputs, positions, torch.zeros(512, 3)),
        {},
    )


class _LongAttention(TorchFunctionMode):
    """Keeps each long attention of a stock call, as dense and as sparse work."""

    def __init__(self) -> None:
        super().__init__()
        self.work: dict[tuple[str, int], Callable[[], Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if (
            func is F.scaled_dot_product_attention
            and not args
            and min(kwargs[x].shape[2] for x in ("query", "key")) >= _LONG
        ):
            q, k, v, mask = (kwargs[name] for name in ("query", "key", "value", "attn_mask"))
            key_mask, number = padding_of(mask, len(k), k.shape[2]).key_mask, len(self.work) // 2
            self.work["dense", number] = partial(func, **kwargs)
            self.work["sparse", number] = partial(sinksparse.sparse_attention, q, k, v, key_mask=key_mask)
        return func(*args, **kwargs or {})


def _measure(family: Callable[[], Any], device: torch.device, compiles: bool) -> None:
    with device:
        model, inputs, keywords = family()
    stock, sparse = model.eval().to(torch.bfloat16).attn_processors, sinksparse.load_processors(model)

    def call(processors: dict[str, Any], stance: str) -> Tensor:
        model.set_attn_processor(dict(processors))
        with torch.compiler.set_stance(stance):
            return model(*inputs, **keywords, return_dict=False)[0]

    with _LongAttention() as attention:
        expected = call(stock, "force_eager")
    model.compile_repeated_blocks(fullgraph=True)
    stances = ["force_eager", "default"] if compiles else ["force_eager"]
    calls = {(name, x): partial(call, own, x) for name, own in (("stock", stock), ("ours", sparse)) for x in stances}
    # Random weights leave the output nearly blind to attention, so this catches only a broken call.
    error = max(require_close(calls["ours", stance](), expected, "The sparse call") for stance in stances)
    seconds = median_seconds(calls | attention.work, device, rounds=3, calls=3)
    dense, operator = (sum(time for key, time in seconds.items() if key[0] == name) for name in ("dense", "sparse"))
    for stance in stances:
        whole, ours = seconds["stock", stance], seconds["ours", stance]
        row = {"family": family.__name__, "compiled": stance == "default", "back end": sparse.report().backend}
        times = {"stock": whole, "ours": ours, "dense attention": dense, "operator": operator}
        ratios = {"speed-up": whole / ours, "predicted": whole / (whole - dense + operator), "error": error}
        row |= {f"{name} ms": round(1e3 * x, 1) for name, x in times.items()}
        print(json.dumps(row | {name: round(x, 3) for name, x in ratios.items()}), flush=True)


@torch.no_grad()
def main(compile: bool = True) -> None:
    print(describe(device := torch.device("cuda")))
    for family in (hunyuan_video, ltx_2, flux):
        _measure(family, device, compile)


if __name__ == "__main__":
    typer.run(main)
