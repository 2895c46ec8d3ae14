"""Run-time selection in a pretrained vision transformer: the relative error of DINOv2-small's last hidden state.

python -m benchmarks.sinksparse_dinov2 PHOTO... [--peers] [--density 0.15]

The peers need a GPU and comfy-kitchen.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import typer
from PIL import Image
from torch import Tensor
from transformers import AttentionInterface, AutoModel

from benchmarks.sinksparse_precision import ROUNDINGS
from sinksparse_plugin import sparse_attention
from sparseattn_core.cli import print_records
from sparseattn_core.devices import choose_device, choose_dtype, describe

_PIXELS = 1008  # 5,185 tokens.
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **keywords: Any) -> tuple[Tensor, None]:
    return module.config.attend(q, k, v).transpose(1, 2).contiguous(), None


@torch.no_grad()
def main(photos: list[Path], peers: bool = False, density: list[float] | None = None) -> None:
    AttentionInterface.register("sinksparse", _attention)
    device = choose_device(None)
    dtype = choose_dtype("bfloat16", device)
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sinksparse").to(device, dtype)
    pixels = np.stack([Image.open(photo).convert("RGB").resize((_PIXELS, _PIXELS)) for photo in photos])
    inputs = torch.tensor((pixels / 255 - _MEAN) / _DEVIATION).permute(0, 3, 1, 2).to(device, dtype)

    def states(attend: Callable[..., Tensor]) -> Tensor:
        model.config.attend = attend
        return torch.cat([model(x[None]).last_hidden_state.float() for x in inputs])

    dense, rows = states(F.scaled_dot_product_attention), []
    for share in density or (0.08, 0.15, 0.3):
        methods = {
            f"Sink-Sparse, {name}": partial(sparse_attention, density=share, **x) for name, x in ROUNDINGS.items()
        }
        if peers:
            from benchmarks.comfy_kitchen_peers import PEERS, peer_attention

            methods |= {name: partial(peer_attention, topk_ratio=share, **options) for name, options in PEERS.items()}
        for name, attend in methods.items():
            errors = [((x - y).norm() / y.norm()).item() for x, y in zip(states(attend), dense, strict=True)]
            each = ", ".join(f"{error:.3f}" for error in errors)
            rows.append({"method": name, "density": str(share), "mean": f"{mean(errors):.3f}", "each": each})
    print_records(f"Relative error against dense, {describe(device)}", rows)


if __name__ == "__main__":
    typer.run(main)
