"""The models and sizes that are timed."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import WanTransformer3DModel, ZImageTransformer2DModel

from sinksparse_plugin.attention.call import Grid


@dataclass(frozen=True)
class Shape:
    name: str
    heads: int
    head_dim: int
    grid: Grid
    layers: int
    feed_forward: int = 0  # Wan's. Z-Image derives its own.
    caption_tokens: int = 0  # In the self-attention, as only Z-Image has them.

    @property
    def tokens(self) -> int:
        return math.prod(self.grid) + self.caption_tokens

    def like(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(0, self.head_dim, device=device, dtype=dtype)

    def random_model(self, device: torch.device, dtype: torch.dtype, batch: int = 1) -> tuple[Any, tuple[Any, ...]]:
        """A transformer with the dtypes that `from_pretrained` would give it, and the arguments of one call."""
        frames, rows, columns = self.grid
        model: Any
        with device:
            latents = torch.randn(batch, 16, frames, 2 * rows, 2 * columns, dtype=dtype)
            if self.caption_tokens:
                model = ZImageTransformer2DModel(n_layers=self.layers)
                caption = torch.randn(self.caption_tokens, model.config.cap_feat_dim, dtype=dtype)
                arguments: tuple[Any, ...] = list(latents), torch.full([batch], 0.5), [caption] * batch
            else:
                heads = {"num_attention_heads": self.heads, "attention_head_dim": self.head_dim}
                model = WanTransformer3DModel(**heads, ffn_dim=self.feed_forward, num_layers=self.layers)
                text = torch.randn(batch, 512, model.config.text_dim, dtype=dtype)
                arguments = latents, torch.full([batch], 500.0), text
        for name, parameter in model.named_parameters():
            if not set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
                parameter.data = parameter.data.to(dtype)
        if not self.caption_tokens:
            model.rope.float()
        return model.eval(), arguments


def resident_gigabytes(model: Any) -> float:
    """Of the weights. A quantised one is a tensor that holds several."""
    tensors = (*model.parameters(), *model.buffers())
    parts = ([getattr(x, name) for name in x.tensor_data_names] if hasattr(x, "qdata") else [x] for x in tensors)
    return sum(part.nbytes for of_one in parts for part in of_one) / 1e9


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("wan-1.3b", 12, 128, (21, 30, 52), layers=30, feed_forward=8960),  # 480p, 81 frames.
        Shape("z-image", 30, 128, (1, 128, 128), layers=30, caption_tokens=128),  # 2048².
        Shape("z-image-1024", 30, 128, (1, 64, 64), layers=30, caption_tokens=128),
        Shape("wan-14b", 40, 128, (21, 45, 80), layers=2, feed_forward=13824),  # 720p, 81 frames; 2 of 40 layers.
        Shape("small-wan", 4, 64, (9, 20, 28), layers=6, feed_forward=704),
    )
}
