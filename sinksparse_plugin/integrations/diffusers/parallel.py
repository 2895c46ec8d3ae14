"""diffusers' Ulysses context parallelism: each process holds some tokens, and attends to all tokens for some heads."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sinksparse_plugin.attention.projections import Projections
from sparseattn_core.errors import UnsupportedError


def ulysses_group(model: Any) -> Any:
    """The processes that share a call, or None if it isn't shared. Other kinds of parallelism are refused."""
    if (config := getattr(model, "_parallel_config", None)) is None:
        return None
    context = config.context_parallel_config
    if context is None or getattr(config, "tensor_parallel_config", None) is not None:
        raise UnsupportedError("Tensor parallelism is not supported. Use ContextParallelConfig(ulysses_degree=...).")
    if context.ring_degree > 1:
        raise UnsupportedError("Ring attention is not supported. Use ContextParallelConfig(ulysses_degree=...) alone.")
    if not model._cp_plan:
        raise UnsupportedError(f"Context parallelism is not supported for {type(model).__name__}. Use one process.")
    return context._ulysses_mesh.get_group()


def _shares(count: int, group: Any) -> list[int]:
    """As `tensor_split` has them, which is how diffusers deals the tokens."""
    return [len(share) for share in torch.empty(count, device="meta").tensor_split(dist.get_world_size(group))]


class Exchange(NamedTuple):
    """Between this process's tokens of all heads and all tokens of its heads, as (batch, tokens, heads, head dim)."""

    group: Any
    tokens: int
    heads: int

    @property
    def local_heads(self) -> slice:
        shares, rank = _shares(self.heads, self.group), dist.get_rank(self.group)
        return slice(sum(shares[:rank]), sum(shares[: rank + 1]))

    def gather_tokens(self, given: Projections) -> Projections:
        """The norms span all heads and the angles are this process's, so both are applied first."""
        q, k, v = (self._swap(x.transpose(1, 2), 2, 1, self.tokens) for x in given.prepared(None))
        return Projections(q, k, v)

    def gather_heads(self, out: Tensor) -> Tensor:
        return self._swap(out, 1, 2, self.heads)

    def gather_scores(self, scores: Tensor) -> tuple[Tensor, slice]:
        """Every process gets every head's block scores, so that one threshold serves them all."""
        copies = scores.expand(1, dist.get_world_size(self.group), *scores.shape)
        return self.gather_heads(copies)[0, 0], self.local_heads

    def _swap(self, x: Tensor, dealt: int, gathered: int, whole: int) -> Tensor:
        """Deal one axis out, and gather another, to the length `whole`."""
        # Not at the top: torch builds without distributed support can't import it.
        from torch.distributed import _functional_collectives as collectives

        sent = x.tensor_split(dist.get_world_size(self.group), dealt)
        local = list(sent[dist.get_rank(self.group)].shape)
        shapes = [[*local[:gathered], share, *local[gathered + 1 :]] for share in _shares(whole, self.group)]
        sizes, flat = list(map(math.prod, shapes)), torch.cat([part.flatten() for part in sent])
        # In torch 2.11 the differentiable one can't be called inside a compiled block's operator.
        swap = collectives.all_to_all_single_autograd if flat.requires_grad else collectives.all_to_all_single
        received = collectives.wait_tensor(swap(flat, sizes, [part.numel() for part in sent], self.group))
        return torch.cat(
            [part.view(shape) for part, shape in zip(received.split(sizes), shapes, strict=True)], gathered
        )
