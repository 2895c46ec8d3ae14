"""What an adapter provides. Only calibration, and the fused norms and RoPE, need one."""

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from sinksparse_plugin.attention.call import Grid
from sinksparse_plugin.attention.projections import Projections
from sparseattn_core.fingerprint import Fingerprint


class Adapter(ABC):
    """In every sparse layer the grid's tokens come first, in row order. Any tokens after them stay exact."""

    model_class: type
    processor_class: type  # The stock one, which `project` stands in for.
    attention_name: str  # Of the self-attention in a block.
    pads_captions = False  # Whether the model gives its layers a mask, which hides nothing of the grid.

    @abstractmethod
    def blocks(self, model: Any) -> list[Any]:
        """The transformer blocks whose self-attention sees the grid."""

    def layers(self, model: Any) -> list[Any]:
        return [getattr(block, self.attention_name) for block in self.blocks(model)]

    @abstractmethod
    def read_grid(self, model: Any, arguments: dict[str, Any]) -> Grid | str:
        """The grid of a call with these arguments to `forward`, or the reason why it has none."""

    @abstractmethod
    def read_noise_level(self, arguments: dict[str, Any]) -> float:
        """From 1, pure noise, down to 0."""

    def is_stock(self, processor: Any) -> bool:
        """Neither a subclass, nor the stock class with its method replaced."""
        method = inspect.getattr_static(self.processor_class, "__call__")
        is_own = inspect.isfunction(method) and method.__code__.co_filename == inspect.getfile(self.processor_class)
        return type(processor) is self.processor_class and is_own

    @abstractmethod
    def project(self, attn: Any, *args: Any, **kwargs: Any) -> tuple[Projections, Tensor | None] | None:
        """From the stock processor's arguments: the queries, keys and values with their norms and RoPE still to be
        applied, and the attention mask. It gives None for a call that is not of the usual kind."""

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
