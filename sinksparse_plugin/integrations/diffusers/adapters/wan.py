"""Wan. `attn1` is the self-attention; the cross-attention stays stock."""

from collections.abc import Iterator
from typing import Any

from diffusers import WanTransformer3DModel, WanVACETransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor, nn

from sinksparse_plugin.attention.call import Grid
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.integrations.diffusers.adapters.base import Adapter, defer_norms, inverse_power


class WanAdapter(Adapter):
    model_class: type = WanTransformer3DModel
    processor_class = WanAttnProcessor
    attention_name = "attn1"

    def blocks(self, model: Any) -> list[Any]:
        return list(model.blocks)

    def read_grid(self, model: Any, arguments: dict[str, Any]) -> Grid | str:
        size = arguments["hidden_states"].shape[2:]
        frames, rows, columns = (n // patch for n, patch in zip(size, model.config.patch_size, strict=True))
        return frames, rows, columns

    def read_noise_level(self, arguments: dict[str, Any]) -> float:
        # With a timestep for each token, the conditioning tokens have none of the noise.
        return arguments["timestep"].max().item() / 1000

    def project(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Any = None,
    ) -> tuple[Projections, None] | None:
        if encoder_hidden_states is not None or attention_mask is not None or rotary_emb is None:
            return None
        if attn.fused_projections:
            q, k, v = attn.to_qkv(hidden_states).chunk(3, dim=-1)
        else:
            q, k, v = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
        q, k, norms = defer_norms(attn, q, k)
        q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in (q, k, v))
        return Projections(q, k, v, rotary_emb[0][:, :, 0, ::2], rotary_emb[1][:, :, 0, ::2], *norms), None

    def gain(self, block: Any, arguments: dict[str, Any], output: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        temb = arguments["temb"]
        temb = temb[:, tokens] if temb.ndim == 4 else temb[:, None]  # One timestep for each token, or for all.
        gates = block.scale_shift_table[0, 2].to(temb.device).float() + temb[:, :, 2].float()
        stream = self._stream(block, arguments, tokens).float() + gates * output[:, tokens].float()
        return gates.square().mean(1).sqrt(), inverse_power(stream)

    def _stream(self, block: Any, arguments: dict[str, Any], tokens: Tensor) -> Tensor:
        """What the block adds its attention to."""
        return arguments["hidden_states"][:, tokens]

    def stable_parameters(self, model: Any) -> Iterator[tuple[nn.Module, str]]:
        for block in self.blocks(model):
            yield block, "scale_shift_table"
            yield block.attn1.norm_q, "weight"


class VaceAdapter(WanAdapter):
    """The control blocks run first, on a residual stream of their own over the same grid."""

    model_class = WanVACETransformer3DModel

    def blocks(self, model: Any) -> list[Any]:
        return [*model.vace_blocks, *model.blocks]

    def _stream(self, block: Any, arguments: dict[str, Any], tokens: Tensor) -> Tensor:
        main = super()._stream(block, arguments, tokens)
        if "control_hidden_states" not in arguments:
            return main
        control = arguments["control_hidden_states"][:, tokens]
        return control if block.proj_in is None else block.proj_in(control) + main
