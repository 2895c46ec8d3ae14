"""Z-Image. The noise refiners see the image, and the main layers the image and then the caption.

The learned tokens that fill each of those up to a multiple of 32 are attended to, so they stay exact with the caption.
The context refiners see only text, and stay stock.
"""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers import ZImageTransformer2DModel
from diffusers.models.transformers.transformer_z_image import ZSingleStreamAttnProcessor
from torch import Tensor, nn

from sinksparse_plugin.attention.call import Grid
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.integrations.diffusers.adapters.base import Adapter, defer_norms, inverse_power


class ZImageAdapter(Adapter):
    model_class = ZImageTransformer2DModel
    processor_class = ZSingleStreamAttnProcessor
    attention_name = "attention"
    pads_captions = True

    def blocks(self, model: Any) -> list[Any]:
        return [*model.noise_refiner, *model.layers]

    def read_grid(self, model: Any, arguments: dict[str, Any]) -> Grid | str:
        images = arguments["x"]
        if isinstance(images[0], list):
            return "the omni mode orders its tokens differently"
        if len({image.shape for image in images}) > 1:
            return "the images of the batch differ in size"
        _, frames, height, width = images[0].shape
        patch = arguments["patch_size"]
        return frames // arguments["f_patch_size"], height // patch, width // patch

    def read_noise_level(self, arguments: dict[str, Any]) -> float:
        return 1 - arguments["t"].min().item()

    def project(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        freqs_cis: Any = None,
    ) -> tuple[Projections, Tensor | None] | None:
        if freqs_cis is None or (attention_mask is not None and attention_mask.ndim != 2):
            return None
        q, k, v = (to(hidden_states).unflatten(2, (attn.heads, -1)) for to in (attn.to_q, attn.to_k, attn.to_v))
        q, k, norms = defer_norms(attn, q, k)
        cos, sin = torch.view_as_real(freqs_cis).unbind(-1)
        return Projections(q, k, v, cos, sin, *norms), None if attention_mask is None else attention_mask[:, None, None]

    def gain(self, block: Any, arguments: dict[str, Any], output: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        # The output is normalised before it is gated. The norm's answer to ones is its weight, wherever that is held.
        gate = block.adaLN_modulation(arguments["adaln_input"]).chunk(4, dim=1)[1].float().tanh()
        gate = gate * block.attention_norm2(torch.ones_like(output[:, 0])).float()
        attended = output[:, tokens].float()
        norm_gain = inverse_power(attended) * attended.shape[-1]
        stream = arguments["x"][:, tokens].float() + gate[:, None] * attended * norm_gain.sqrt()[..., None]
        return gate, norm_gain * inverse_power(stream)

    def stable_parameters(self, model: Any) -> Iterator[tuple[nn.Module, str]]:
        for block in self.blocks(model):
            yield block.adaLN_modulation[0], "bias"
            yield block.attention_norm1, "weight"
