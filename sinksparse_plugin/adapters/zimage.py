"""Z-Image. The noise refiners see the image, and the main layers the image and then the caption.

The learned tokens that fill each of those up to a multiple of 32 are attended to, so they stay exact with the caption.
The context refiners see only text, and stay stock.
"""

from collections.abc import Iterator
from typing import Any

from diffusers import ZImageTransformer2DModel
from torch import Tensor, nn

from sinksparse_plugin.adapters.base import Adapter, Call, rotate


class ZImageAdapter(Adapter):
    model_class = ZImageTransformer2DModel

    def layers(self, model: Any) -> list[Any]:
        return [block.attention for block in (*model.noise_refiner, *model.layers)]

    def read_call(self, model: Any, arguments: dict[str, Any]) -> Call | str:
        images = arguments["x"]
        if isinstance(images[0], list):
            return "the omni mode orders its tokens differently"
        if len({image.shape for image in images}) > 1:
            return "the images of the batch differ in size"
        _, frames, height, width = images[0].shape
        patch = arguments["patch_size"]
        grid = frames // arguments["f_patch_size"], height // patch, width // patch
        return Call(grid, 1 - arguments["t"].min().item())

    def project(self, attn: Any, hidden_states: Tensor, rotary: Any) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (to(hidden_states).unflatten(2, (attn.heads, -1)) for to in (attn.to_q, attn.to_k, attn.to_v))
        if attn.norm_q is not None:
            q, k = attn.norm_q(q), attn.norm_k(k)
        return rotate(q, rotary[:, :, None]), rotate(k, rotary[:, :, None]), v

    def stable_parameters(self, model: Any) -> Iterator[tuple[nn.Module, str]]:
        for block in (*model.noise_refiner, *model.layers):
            yield block.adaLN_modulation[0], "bias"
            yield block.attention_norm1, "weight"
