"""What an adapter provides."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from sinksparse_plugin.attention.call import Call, Grid
from sinksparse_plugin.attention.projections import Projections
from sparseattn_core.fingerprint import Fingerprint
from sparseattn_core.precision import product_dtype


class Adapter(ABC):
    """In every sparse layer the grid's tokens come first, in row order. Any tokens after them stay exact."""

    model_class: type
    attention_name: str  # Of the self-attention in a block.

    @abstractmethod
    def blocks(self, model: Any) -> list[Any]:
        """The transformer blocks whose self-attention sees the grid."""

    def layers(self, model: Any) -> list[Any]:
        return [getattr(block, self.attention_name) for block in self.blocks(model)]

    @abstractmethod
    def read_call(self, model: Any, arguments: dict[str, Any]) -> Call | str:
        """The call with these arguments to `forward`, or the reason why it must run dense."""

    def _call(self, model: Any, latents: Tensor, grid: Grid, noise_level: float) -> Call:
        attn, dtype = getattr(self.blocks(model)[0], self.attention_name), product_dtype(latents.device, latents.dtype)
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in (latents, *model.parameters()))
        like = latents.new_empty(0, attn.heads, attn.inner_dim // attn.heads, dtype=dtype, requires_grad=is_tracked)
        return Call(grid, noise_level, like)

    @abstractmethod
    def project(self, attn: Any, hidden_states: Tensor, rope: Any) -> Projections:
        """The layer's queries, keys and values, with their norms and RoPE still to be applied."""

    @abstractmethod
    def gain(self, block: Any, arguments: dict[str, Any], output: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """How a small change d in the attention's `output` shows in the residual stream, relative to that stream.

        For the block's call with `arguments`, it gives a gate (batch, width) and weights (batch, tokens), in float32,
        such that the squared relative change at each of `tokens` is its weight times ‖gate·d‖².
        """

    @abstractmethod
    def stable_parameters(self, model: Any) -> Iterator[tuple[nn.Module, str]]:
        """Parameters that tell checkpoints apart, and that neither LoRAs nor quantisers change."""

    def fingerprint(self, model: Any) -> Fingerprint:
        layers = self.layers(model)
        architecture = {
            "class": self.model_class.__name__,
            "layers": len(layers),
            "heads": layers[0].heads,
            "width": layers[0].inner_dim,
        }
        return Fingerprint.of(architecture, read_from_disk(model, self.stable_parameters(model)))


def read_from_disk(model: Any, parameters: Iterator[tuple[nn.Module, str]]) -> Iterator[tuple[nn.Module, str]]:
    """Group offloading to disk leaves noise in the parameters, so each one's group is loaded while it is looked at."""
    registries = (module._diffusers_hook for module in model.modules() if hasattr(module, "_diffusers_hook"))
    groups = [hook.group for registry in registries if (hook := registry.get_hook("group_offloading"))]
    group_of = {tensor: group for group in groups if group.offload_to_disk_path for tensor in group.tensor_to_key}

    def group_holding(pair: tuple[nn.Module, str]) -> Any:
        return group_of.get(getattr(getattr(pair[0], "base_layer", pair[0]), pair[1]))

    for group, pairs in itertools.groupby(parameters, group_holding):
        if group:
            group.onload_()
        yield from pairs
        if group:
            group.offload_()


def project_out(attn: Any, x: Tensor) -> Tensor:
    for module in attn.to_out:
        x = module(x)
    return x


def inverse_power(x: Tensor) -> Tensor:
    return 1 / x.square().sum(-1).clamp(min=1e-12)


def _is_plain_norm(norm: Any) -> bool:
    """Offloading and casting replace a module's `forward`, and its weight is of no use outside that."""
    is_hooked = "forward" in vars(norm) or norm._forward_hooks or norm._forward_pre_hooks
    has_weight_alone = getattr(norm, "weight", None) is not None and getattr(norm, "bias", None) is None
    return type(norm) in (nn.RMSNorm, RMSNorm) and has_weight_alone and norm.eps is not None and not is_hooked


def defer_norms(attn: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor | None, Tensor | None, float]]:
    """The norms' weights and epsilon, for the operator to apply. Norms that it can't stand in for are applied here."""
    if attn.norm_q is None:
        return q, k, (None, None, 0.0)
    if _is_plain_norm(attn.norm_q) and _is_plain_norm(attn.norm_k) and attn.norm_q.eps == attn.norm_k.eps:
        return q, k, (attn.norm_q.weight, attn.norm_k.weight, attn.norm_q.eps)
    return attn.norm_q(q), attn.norm_k(k), (None, None, 0.0)
