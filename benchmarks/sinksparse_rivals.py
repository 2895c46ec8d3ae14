"""Ways to attend that the product doesn't have, for comparison. They are slow, and only their quality counts."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sinksparse_plugin import Masks, Settings, hybrid_attention
from sinksparse_plugin.ops.bits import unpack_bits
from sinksparse_plugin.ops.blocks import real_tokens, split_blocks
from sinksparse_plugin.processors import Handler, LayerInput


def _means(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    counts = split_blocks(x.new_ones(x.shape[2], dtype=torch.float32), size, -1).sum(-1)
    return split_blocks(x.float(), size, -2).sum(-2) / counts[:, None], counts


def _finish(inputs: LayerInput, out: Tensor, settings: Settings) -> Tensor:
    order = inputs.order(settings)
    return inputs.finish(out if order is None else out[:, :, order.argsort()])


class _Rival(Handler):
    def note_dense(self, reason: str) -> None:
        raise RuntimeError(f"A call ran dense: {reason}")


class RunTimeTopK(_Rival):
    """Each row keeps the blocks whose pooled keys best match its pooled query, in the settings' order and pooling."""

    def __init__(self, settings: Settings, density: float) -> None:
        self.settings, self.density = settings, density

    def attend(self, layer: int, inputs: LayerInput) -> Tensor:
        settings, exact = self.settings, inputs.exact_tokens
        q, k, v = inputs.project(settings)
        pooled_q, pooled_k = (_means(x[:, :, : x.shape[2] - exact], settings.block_size)[0] for x in (q, k))
        ranks = (pooled_q @ pooled_k.mT).argsort(descending=True).argsort()
        mask = ranks < math.ceil(self.density * ranks.shape[-1])
        pattern = settings.block_size, settings.group_size, settings.compensation
        out = hybrid_attention(q, k, v, mask, *pattern, exact_tokens=exact, key_mask=inputs.key_mask)
        return _finish(inputs, out, settings)


class WithVariance(_Rival):
    """Disjoint pooling, with min(Σ q²·Var(k) / 2d, log g) added to each pooled logit."""

    def __init__(self, masks: Masks, variance: Literal["coordinate", "group"]) -> None:
        self.masks, self.variance = masks, variance

    def attend(self, layer: int, inputs: LayerInput) -> Tensor:
        settings = self.masks.settings
        q, k, v = inputs.project(settings)
        masked, bits = q.shape[2] - inputs.exact_tokens, self.masks.bits[0]
        phase = self.masks.header.sets[0].phase_at(inputs.call.noise_level)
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
        exact_bias = (kept & real_tokens(k, inputs.key_mask)[:, None, None]).to(q.dtype).log()
        k, v = torch.cat([k, pooled_k.to(k.dtype)], 2), torch.cat([v, pooled_v.to(v.dtype)], 2)
        return _finish(inputs, F.scaled_dot_product_attention(q, k, v, torch.cat([exact_bias, bias], -1)), settings)
