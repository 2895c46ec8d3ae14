"""Queries, keys and values of any size that have a trained model's structure."""

import functools

import torch
from diffusers import WanPipeline
from torch import Tensor

from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Watcher
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.integrations.diffusers.processors import handled_by
from sinksparse_plugin.small_models import small_model_path

_NOISE = 0.2  # Of each coordinate's standard deviation.


class _Recorder(Watcher):
    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}

    def note_dense(self, reason: str) -> None:
        raise RuntimeError(f"A call was not recorded: {reason}")

    def watch(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, output: Tensor) -> None:
        self.layers[layer] = torch.cat(projections.prepared(None))


@functools.cache
def _recorded(device: torch.device) -> Tensor:
    """(3, the heads of all small-wan's layers, tokens, head dim), in the second of two steps."""
    pipe, recorder = WanPipeline.from_pretrained(small_model_path("small-wan")).to(device), _Recorder()
    pipe.set_progress_bar_config(disable=True)
    size = {"height": 160, "width": 224, "num_frames": 33, "num_inference_steps": 2, "guidance_scale": 1.0}
    with handled_by(pipe, lambda name: recorder):
        pipe("a rocket", **size, generator=torch.Generator().manual_seed(0), output_type="latent")
    return torch.cat(list(recorder.layers.values()), dim=1)


def recorded_inputs(num_heads: int, seq_len: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(3, 1, heads, tokens, head dim). Recorded heads are joined into wider ones, and tokens repeat with noise."""
    recorded = _recorded(device)
    heads = (
        torch.arange(num_heads * head_dim // recorded.shape[3], device=device).view(num_heads, -1) % recorded.shape[1]
    )
    tokens, result = torch.arange(seq_len, device=device) % recorded.shape[2], []
    for parts in heads:
        x = torch.cat(recorded[:, parts].unbind(1), dim=-1)[:, tokens]
        result.append((x + _NOISE * x.std(1, keepdim=True) * torch.randn_like(x)).to(dtype))
    return torch.stack(result, dim=1)[:, None]
