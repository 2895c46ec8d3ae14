"""The steps of run-time selection, in PyTorch. `kernels/selection.py` has the same functions as kernels.

Logits are in base 2, and `scale` gives them from the products.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sinksparse_plugin.kernels.blocks import Blocks
from sinksparse_plugin.kernels.constants import MASS_WEIGHT, NO_LOGIT, SQUARINGS
from sinksparse_plugin.selection.features import token_features as token_features
from sparseattn_core.block_sparse.bits import pack_bits, unpack_bits
from sparseattn_core.block_sparse.blocks import split_blocks, valid_tokens
from sparseattn_core.block_sparse.kernels.constants import GROUPS_IN_BLOCK
from sparseattn_core.block_sparse.kernels.operands import Groups, Operands
from sparseattn_core.devices import chunk_rows
from sparseattn_core.precision import at_least_float32


def take(x: Tensor, order: Tensor) -> Tensor:
    """`x` (heads, tokens, width) in this order, with zeros where it has no token."""
    return x[torch.arange(len(x), device=x.device)[:, None], order].masked_fill_(order[..., None] < 0, 0)


def halve(features: Tensor, order: Tensor, run_len: int, leaf_len: int) -> Tensor:
    """Split each run of `order` at its median along its principal direction, then each half, down to the leaves."""
    length, run_len = order.shape[1], min(run_len, 1 << (order.shape[1] - 1).bit_length())
    order, features = F.pad(order, (0, -length % run_len), value=-1), features.float()
    while run_len > leaf_len:
        segments = split_blocks(order, run_len, -1)
        x, is_token = split_blocks(take(features, order), run_len, -2), (segments >= 0)[..., None]
        x = (x - x.sum(2, keepdim=True) / is_token.sum(2, keepdim=True).clamp(min=1)) * is_token
        power = x.mT @ x
        for _ in range(SQUARINGS):  # Every column of a high power of the covariance lies along the direction.
            power = power / power.diagonal(dim1=2, dim2=3).amax(-1)[..., None, None].clamp(min=1e-30)
            power = power @ power
        direction = power.take_along_dim(power.diagonal(dim1=2, dim2=3).argmax(-1)[..., None, None], 3)
        along = (x @ direction).nan_to_num().where(is_token, torch.inf)[..., 0]
        order, run_len = segments.gather(2, along.argsort(stable=True)).flatten(1), run_len // 2
    return order[:, :length]


def nearest_anchors(features: Tensor, anchors: Tensor) -> Tensor:
    pairs = zip(features.float(), anchors.float(), strict=True)
    return torch.stack([(x @ a.T - a.square().sum(-1) / 2).argmax(-1) for x, a in pairs]).byte()


def _pooled(in_order: Tensor, order: Tensor, masked: int, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's mean, total variance and number of tokens. Empty groups fill the last block up."""
    room = 0, -masked % (GROUPS_IN_BLOCK * group_size)
    groups = split_blocks(F.pad(at_least_float32(in_order[:, :masked]), (0, 0, *room)), group_size, -2)
    is_token = split_blocks(F.pad(order[:, :masked] >= 0, room), group_size, -1)
    counts = is_token.sum(-1).to(groups)
    means = groups.sum(2) / counts.clamp(min=1)[..., None]
    variances = ((groups - means[:, :, None]).square().sum(-1) * is_token).sum(-1) / counts.clamp(min=1)
    return means.to(in_order.dtype), variances, counts


def pool_groups(x: Tensor, order: Tensor, masked: int, group_size: int) -> tuple[Tensor, Tensor]:
    """The means and total variances of the groups that the first `masked` positions of `order` fall into."""
    return _pooled(take(x, order), order, masked, group_size)[:2]


def gather_tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_order: Tensor,
    k_order: Tensor,
    masked: int,
    group_size: int,
    rounds_keys: bool,
    rounds_values: bool,
    overwrites: bool = False,
) -> tuple[Operands, Groups, Tensor]:
    """One sample's tokens in order and their groups, each with a batch axis, and the variances of the values' groups.

    Only the kernels round here, and only they take the memory of q and k if `overwrites` allows it.
    """
    orders = q_order, k_order, k_order
    tokens = list(map(take, (q, k, v), orders))
    means, variances, counts = zip(
        *(_pooled(*x, masked, group_size) for x in zip(tokens, orders, strict=True)), strict=True
    )
    groups = Groups(Operands(*(x[None] for x in means)), counts[1][:1].log2())
    return Operands(*(x[None] for x in tokens)), groups, variances[2]


def _chunks(blocks: Blocks) -> list[slice]:
    """Of the mean queries."""
    step, end = (
        chunk_rows(blocks.tokens.k.shape[:3].numel(), blocks.tokens.k.device),
        blocks.num_blocks * GROUPS_IN_BLOCK,
    )
    return [slice(start, min(start + max(step, 32), end)) for start in range(0, end, max(step, 32))]


def _in_columns(blocks: Blocks) -> tuple[Tensor, Tensor, Tensor]:
    """Keys, values and their valid mask, with the blocks and the exact tokens each filled up to whole columns."""
    valid_mask = valid_tokens(blocks.tokens.k, blocks.key_mask)[:, None, :, None]
    if blocks.num_keys is not None:
        valid_mask = valid_mask & (
            torch.arange(blocks.tokens.k.shape[2], device=blocks.tokens.k.device)[:, None] < blocks.num_keys
        )

    def filled(x: Tensor) -> Tensor:
        in_blocks, exact = x.split([blocks.masked, blocks.exact_tokens], 2)
        parts = in_blocks, F.pad(exact, (0, 0, blocks.exact_tokens and blocks.masked % blocks.block_size, 0))
        return torch.cat([F.pad(part, (0, 0, 0, -part.shape[2] % blocks.block_size)) for part in parts], dim=2)

    return filled(at_least_float32(blocks.tokens.k)), filled(at_least_float32(blocks.tokens.v)), filled(valid_mask).mT


def _pooled_logits(mean_q: Tensor, blocks: Blocks, scale: float) -> Tensor:
    groups = slice(blocks.num_blocks * GROUPS_IN_BLOCK)
    products = at_least_float32(mean_q) @ at_least_float32(blocks.groups.means.k[:, :, groups]).mT
    return (products * scale + blocks.groups.log2_counts[:, None, None, groups]).clamp(min=NO_LOGIT)


def _log2_sum(logits: Tensor) -> Tensor:
    return (logits * math.log(2)).logsumexp(-1) / math.log(2)


@torch.no_grad()
def block_masses(blocks: Blocks, scale: float) -> tuple[Tensor, Tensor]:
    """log2 of each column's part of the mean queries' softmax denominators: from its keys, and from its pooled groups.

    Both are (batch, heads, mean queries, columns). The second has only the blocks' columns, or anything in the others.
    """
    (k, _, is_key), mean_q, masses, pooled_masses = _in_columns(blocks), blocks.groups.means.q, [], []
    for chunk in _chunks(blocks):
        logits = (at_least_float32(mean_q[:, :, chunk]) * scale @ k.mT).where(is_key, NO_LOGIT)
        masses.append(_log2_sum(split_blocks(logits, blocks.block_size, -1)))
        pooled_masses.append(
            _log2_sum(split_blocks(_pooled_logits(mean_q[:, :, chunk], blocks, scale), GROUPS_IN_BLOCK, -1))
        )
    return torch.cat(masses, dim=2), torch.cat(pooled_masses, dim=2)


def score_blocks(
    masses: tuple[Tensor, Tensor], spreads: Tensor, variances: Tensor, blocks: Blocks, num_rows: int
) -> tuple[Tensor, Tensor]:
    """One sample's scores (heads, rows, blocks), and each row's heaviest block.

    A score is the error that is expected from pooling the block, once the correction has been added. For a mean query,
    a block has the softmax mass m, and its pooled groups have m̂. Its score is spread · ((m − m̂)² + m² / 10) · Var(v).
    The correction removes the error of the mean query itself, and what is left grows with the `spreads`: the variance
    of a group's logits about the mean query's. `variances` are those of the values within each group.

    A row's best score is infinite, so that it is kept. A pair of blocks has -1 if either holds no token.
    """
    num_blocks, denominators = blocks.num_blocks, _log2_sum(masses[0][0])[..., None]
    mass, pooled_mass = ((x[0, ..., :num_blocks] - denominators).clamp(max=0).exp2() for x in masses)
    spreads, variances = (
        x[:, : num_blocks * GROUPS_IN_BLOCK].unflatten(1, (num_blocks, -1)) for x in (spreads, variances)
    )
    errors = ((mass - pooled_mass).square() + MASS_WEIGHT * mass.square()).unflatten(1, (num_blocks, -1))
    scores = ((spreads[..., None] * errors).sum(2) * variances.sum(2)[:, None]).nan_to_num()
    scores.scatter_(2, scores.argmax(2, keepdim=True), torch.inf)
    block = torch.arange(num_blocks, device=scores.device)
    is_pair = (block[:, None] < num_rows) & (
        block * blocks.block_size < (blocks.masked if blocks.num_keys is None else blocks.num_keys)
    )
    return scores.where(is_pair, -1), mass.unflatten(1, (num_blocks, -1)).sum(2).argmax(2).int()


def keep_best(scores: Tensor, density: float) -> Tensor:
    """The bits of the mask that keeps the best `density` of all the heads' pairs of blocks, and each row's best."""
    # By rank and not by a threshold, since under sharp attention most scores underflow, and tie at zero.
    ranks = scores.flatten().argsort(descending=True, stable=True).argsort().view(scores.shape)
    return pack_bits((ranks < ((scores >= 0).sum() * density).round()) | scores.isinf())[None]


def corrections(blocks: Blocks, bits: Tensor, masses: object, scale: float) -> Tensor:
    """dense(q̄) − hybrid(q̄) for each mean query q̄, under its row of a mask that the batch shares.

    Only the kernels need `masses`.
    """
    (k, v, is_key), mean_q, results = _in_columns(blocks), blocks.groups.means.q, []
    pooled_v = at_least_float32(blocks.groups.means.v[:, :, : blocks.num_blocks * GROUPS_IN_BLOCK])
    kept = unpack_bits(bits, blocks.num_blocks).repeat_interleave(GROUPS_IN_BLOCK, 2)
    for chunk in _chunks(blocks):
        logits = (at_least_float32(mean_q[:, :, chunk]) * scale @ k.mT).where(is_key, NO_LOGIT)
        is_exact = F.pad(kept[:, :, chunk], (0, blocks.num_columns - blocks.num_blocks), value=True)
        exact_logits = logits.where(is_exact.repeat_interleave(blocks.block_size, 3), NO_LOGIT)
        is_pooled = ~kept[:, :, chunk].repeat_interleave(GROUPS_IN_BLOCK, 3)
        pooled_logits = _pooled_logits(mean_q[:, :, chunk], blocks, scale).where(is_pooled, NO_LOGIT)
        dense, hybrid = (
            (x * math.log(2)).softmax(-1) for x in (logits, torch.cat([exact_logits, pooled_logits], dim=3))
        )
        results.append((dense - hybrid[..., : k.shape[2]]) @ v - hybrid[..., k.shape[2] :] @ pooled_v)
    return torch.cat(results, dim=2).to(mean_q.dtype)
