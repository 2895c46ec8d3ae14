"""Ways to attend that the product doesn't have, for comparison. They are slow, and only their quality counts."""

import math
from abc import abstractmethod
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sinksparse_plugin import Masks, Settings, hybrid_attention
from sinksparse_plugin.attention.call import Call
from sinksparse_plugin.attention.handlers import Attender, Heads, exact_tokens
from sinksparse_plugin.attention.projections import Projections
from sparseattn_core.block_sparse.bits import unpack_bits
from sparseattn_core.block_sparse.blocks import split_blocks, valid_tokens


def _means(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    counts = split_blocks(x.new_ones(x.shape[2], dtype=torch.float32), size, -1).sum(-1)
    return split_blocks(x.float(), size, -2).sum(-2) / counts[:, None], counts


class _Rival(Attender):
    settings: Settings

    def attend(self, layer: int, call: Call, projections: Projections, key_mask: Tensor | None, heads: Heads) -> Tensor:
        order = self.settings.token_order(call.grid, projections.v)
        out = self._attend(layer, call, *projections.prepared(order), exact_tokens(call, projections), key_mask)
        return (out if order is None else out[:, :, order.argsort()]).transpose(1, 2)

    @abstractmethod
    def _attend(
        self, layer: int, call: Call, q: Tensor, k: Tensor, v: Tensor, exact: int, key_mask: Tensor | None
    ) -> Tensor: ...

    def note_dense(self, reason: str) -> None:
        raise RuntimeError(f"A call ran dense: {reason}")


class RunTimeTopK(_Rival):
    """Each row keeps the blocks whose pooled keys best match its pooled query, in the settings' order and pooling."""

    def __init__(self, settings: Settings, density: float) -> None:
        self.settings, self.density = settings, density

    def _attend(
        self, layer: int, call: Call, q: Tensor, k: Tensor, v: Tensor, exact: int, key_mask: Tensor | None
    ) -> Tensor:
        settings = self.settings
        pooled_q, pooled_k = (_means(x[:, :, : x.shape[2] - exact], settings.block_size)[0] for x in (q, k))
        ranks = (pooled_q @ pooled_k.mT).argsort(descending=True).argsort()
        mask = ranks < math.ceil(self.density * ranks.shape[-1])
        pattern = settings.block_size, settings.group_size, settings.compensation
        return hybrid_attention(q, k, v, mask, *pattern, exact_tokens=exact, key_mask=key_mask)


class WithVariance(_Rival):
    """Disjoint pooling, with min(Σ q²·Var(k) / 2d, log g) added to each pooled logit."""

    def __init__(self, masks: Masks, variance: Literal["coordinate", "group"]) -> None:
        self.masks, self.settings, self.variance = masks, masks.settings, variance

    def _attend(
        self, layer: int, call: Call, q: Tensor, k: Tensor, v: Tensor, exact: int, key_mask: Tensor | None
    ) -> Tensor:
        settings = self.settings
        masked, bits = q.shape[2] - exact, self.masks.bits[0]
        phase = self.masks.header.sets[0].phase_at(call.noise_level)
        kept = F.pad(unpack_bits(bits[phase, layer].to(q.device), bits.shape[3]), (0, 1, 0, 1), value=True)
        position = torch.arange(q.shape[2], device=q.device)
        block = (position // settings.block_size).where(position < masked, -1)
        kept = kept[:, block][:, :, block]

        (pooled_k, counts), (squares, _), (pooled_v, _) = (
            _means(x[:, :, :masked], settings.group_size) for x in (k, k.float().square(), v)
        )
        variances = (squares - pooled_k.square()).clamp(min=0)
        if self.variance == "group":
            variances = variances.mean(-1, keepdim=True).expand_as(variances)
        bias = counts.log() + (q.float().square() @ variances.mT / (2 * q.shape[3])).minimum(counts.log())
        bias = bias.masked_fill(kept[:, :, : masked : settings.group_size], -math.inf).to(q.dtype)
        exact_bias = (kept & valid_tokens(k, key_mask)[:, None, None]).to(q.dtype).log()
        k, v = torch.cat([k, pooled_k.to(k.dtype)], 2), torch.cat([v, pooled_v.to(v.dtype)], 2)
        return F.scaled_dot_product_attention(q, k, v, torch.cat([exact_bias, bias], -1))
