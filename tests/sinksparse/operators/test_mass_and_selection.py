import pytest
import torch

from sinksparse_plugin import block_mass, covering_mask
from sinksparse_plugin.calibration.selection import covering_mask_at_density
from tests.sinksparse.reference import mass_by_token


@pytest.mark.parametrize("tokens", [1, 63, 64, 111])
def test_mass_is_that_of_a_loop_over_tokens(tokens):
    q, k = 2 * torch.randn(2, 2, 3, tokens, 8, dtype=torch.float64)
    mass = block_mass(q, k, block_size=16)
    torch.testing.assert_close(mass, mass_by_token(q, k, 16))
    torch.testing.assert_close(mass.sum(-1), torch.ones_like(mass[..., 0]))


def test_padding_and_exact_tokens_are_in_no_block():
    q, k = torch.randn(2, 2, 3, 111, 8, dtype=torch.float64)
    options = {"exact_tokens": 20, "key_mask": torch.rand(2, 111) < 0.7}
    torch.testing.assert_close(block_mass(q, k, 16, **options), mass_by_token(q, k, 16, **options))


@pytest.mark.parametrize(
    ("mass", "tau", "kept"),
    [
        ([0.125, 0.5, 0.125, 0.25], 0.5, [1]),
        ([0.125, 0.5, 0.125, 0.25], 0.75, [1, 3]),
        ([0.125, 0.5, 0.125, 0.25], 0.76, [0, 1, 3]),
        ([2.0, 2.0, 2.0, 2.0], 0.5, [0, 1]),
        ([0.0, 3.0, 1.0, 0.0], 1.0, [1, 2]),
        ([0.25, 0.25, 0.5], 1e-9, [2]),
    ],
)
def test_a_row_keeps_the_shortest_prefix_and_ties_go_to_the_lower_index(mass, tau, kept):
    assert covering_mask(torch.tensor(mass), tau).nonzero()[:, 0].tolist() == kept


@pytest.mark.parametrize(
    ("mass", "tau", "message"),
    [([0.0, 0.0], 0.5, "sums to zero"), ([1.0, torch.nan], 0.5, "finite"), ([1.0], 0, "tau"), ([1.0], 1.5, "tau")],
)
def test_bad_mass_or_tau_is_refused(mass, tau, message):
    with pytest.raises(ValueError, match=message):
        covering_mask(torch.tensor(mass), tau)


@pytest.mark.parametrize("density", [0.15, 0.3, 0.8])
def test_a_density_is_reached_by_one_tau_for_every_row(density):
    mass = (2 * torch.randn(3, 4, 40, 40, dtype=torch.float64)).softmax(-1)
    mask = covering_mask_at_density(mass, density)
    assert mask.float().mean().item() == pytest.approx(density, abs=1e-3)
    assert torch.equal(mask, covering_mask(mass, (mass * mask).sum(-1).min().item() - 1e-12))


def test_the_extreme_densities_keep_everything_or_one_block_a_row():
    mass = (30 * torch.randn(2, 2, 20, 20)).softmax(-1)
    assert covering_mask_at_density(mass, 1.0).all()
    assert torch.equal(covering_mask_at_density(mass, 1e-6), mass == mass.amax(-1, keepdim=True))
