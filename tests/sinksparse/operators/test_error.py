import math

import pytest
import torch

from sinksparse_plugin.calibration.error import block_error, sample_queries
from sinksparse_plugin.calibration.selection import best_blocks
from sinksparse_plugin.masks.tiling import tiled_order
from sparseattn_core.block_sparse.pattern import Pattern
from tests.sinksparse.reference import error_by_block
from tests.support import DEVICE, KERNEL_DTYPES, error


def arguments(tokens, exact_tokens, block_size, group_size, compensation, head_dim=8, to=(torch.float64,)):
    q, k, v = (
        (torch.randn(3, 2, tokens, 2, head_dim) + torch.tensor([0.3, 0.3, 3]).view(3, 1, 1, 1, 1))
        .to(*to)
        .transpose(2, 3)
    )
    samples, shares = sample_queries(tokens - exact_tokens, block_size, 3, q.device)
    weights, outlet = (
        shares * torch.rand(2, len(samples), device=q.device),
        torch.randn(2, 2, head_dim, 20, device=q.device),
    )
    key_mask = torch.arange(tokens, device=q.device) < torch.tensor(
        [[tokens], [tokens - exact_tokens // 2]], device=q.device
    )
    pattern = Pattern(block_size=block_size, group_size=group_size, compensation=compensation)
    return 2 * q[:, :, samples], k, v, weights, outlet, pattern, exact_tokens, key_mask


@pytest.mark.parametrize("compensation", ["disjoint", "none"])
@pytest.mark.parametrize(("tokens", "exact_tokens"), [(64, 0), (111, 20)])
def test_the_error_is_that_of_a_loop_over_blocks(tokens, exact_tokens, compensation):
    inputs = arguments(tokens, exact_tokens, 16, 4, compensation)
    torch.testing.assert_close(block_error(*inputs), error_by_block(*inputs), rtol=1e-6, atol=1e-12)


def test_groups_of_one_make_no_error():
    assert block_error(*arguments(64, 0, 16, 1, "disjoint")).max() < 1e-20


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("tokens", "exact_tokens", "block_size", "group_size", "compensation", "head_dim"),
    [
        (333, 0, 64, 16, "disjoint", 64),
        (401, 45, 128, 32, "disjoint", 128),
        (150, 0, 64, 2, "disjoint", 64),
        (150, 9, 64, 16, "none", 64),
    ],
)
def test_the_kernel_matches_the_loop(dtype, tokens, exact_tokens, block_size, group_size, compensation, head_dim):
    pytest.importorskip("triton")
    inputs = arguments(tokens, exact_tokens, block_size, group_size, compensation, head_dim, (DEVICE, dtype))
    assert error(block_error(*inputs, backend="triton"), error_by_block(*inputs)) < 4 * torch.finfo(dtype).eps


def test_over_sixteen_turns_every_query_is_sampled_and_shares_follow_the_blocks_sizes():
    turns = [sample_queries(300, 128, turn, "cpu") for turn in range(16)]
    assert torch.cat([positions for positions, _ in turns]).unique().tolist() == list(range(300))
    assert turns[0][1].view(3, -1).sum(1).tolist() == pytest.approx([1, 1, 44 / 128])


@pytest.mark.parametrize(
    ("grid", "block_size", "box", "group_box"),
    [
        ((9, 20, 28), 64, [2, 4, 8], [1, 4, 4]),
        ((21, 30, 52), 128, [2, 8, 8], [2, 4, 4]),
        ((1, 64, 64), 64, [1, 8, 8], [1, 4, 4]),
    ],
)
def test_whole_blocks_and_their_groups_are_boxes(grid, block_size, box, group_box):
    order = tiled_order(grid, block_size)
    assert order.sort().values.tolist() == list(range(math.prod(grid)))
    whole = math.prod(extent // side * side for extent, side in zip(grid, box, strict=True))
    coordinates = torch.stack(torch.unravel_index(order[:whole], grid), dim=-1)
    for sides in (box, group_box):
        own = coordinates.view(-1, math.prod(sides), 3)
        assert (own.amax(1) - own.amin(1) + 1).unique(dim=0).tolist() == [sides]


def test_the_tiled_order_which_masks_depend_on_stays_as_it_is():
    assert tiled_order((1, 3, 5), 4).tolist() == [0, 1, 5, 6, 2, 3, 7, 8, 4, 9, 10, 11, 12, 13, 14]
    assert tiled_order((2, 4, 8), 32)[[1, 2, 4, 8, 16, 32]].tolist() == [1, 8, 2, 16, 32, 4]


@pytest.mark.parametrize("kind", ["spread", "tied", "zero"])
@pytest.mark.parametrize("density", [0.01, 0.3, 1.0])
def test_one_threshold_keeps_the_diagonal_and_the_best_of_the_rest(kind, density):
    scores = {"spread": (9 * torch.randn(3, 2, 20, 20)).exp(), "tied": torch.randint(4, (3, 2, 20, 20)).float()}
    scores = scores.get(kind, torch.zeros(3, 2, 20, 20))
    ranked = (
        scores.masked_fill(torch.eye(20, dtype=torch.bool), math.inf).flatten().argsort(descending=True, stable=True)
    )
    kept = torch.stack(list(best_blocks(scores, density))).flatten().nonzero()[:, 0]
    assert kept.tolist() == sorted(ranked[: max(round(density * 2400), 120)].tolist())


@pytest.mark.parametrize("tau", [0.5, 0.9])
def test_tau_is_the_share_of_the_scores_to_cover(tau):
    scores = torch.randn(3, 2, 20, 20).exp() * (1 - torch.eye(20))
    kept = scores[torch.stack(list(best_blocks(scores, tau=tau)))]
    assert kept.sum() - kept[kept > 0].min() < tau * scores.sum() <= kept.sum()
