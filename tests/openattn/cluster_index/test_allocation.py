import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from openattn_plugin.cluster_index.flat.allocation import error_gate, water_fill
from openattn_plugin.cluster_index.layout import READ_ALL, choose_layout
from openattn_plugin.kernels.constants import NO_ERROR
from openattn_plugin.settings import Settings


@pytest.mark.parametrize("shift", [3.0, -3.0])
def test_the_error_gate_is_the_papers_formula_and_a_negative_mean_logit_keeps_its_sign(shift):
    q, keys = torch.ones(8, dtype=torch.float64) / 4, torch.randn(20, 8, dtype=torch.float64) + shift
    mean, sigma = (keys.mean(0) @ q).item(), (keys.var(0, correction=0) @ q.square()).sqrt().item()
    found = error_gate(q, torch.tensor([20]), keys.sum(0, True), keys.square().sum(0, True))
    assert mean * shift > 0
    assert found.exp().item() == pytest.approx(20 * math.exp(mean + sigma**2 / 2) * math.erf(sigma / math.sqrt(2)))


@pytest.mark.parametrize(
    ("errors", "counts", "total", "quotas"),
    [
        ([4, 2, 1, 1], [100, 100, 100, 100], 16, [8, 4, 2, 2]),
        ([4, 2, 1, 1], [4, 100, 100, 100], 16, [4, 6, 3, 3]),
        ([1, 3, 2], [100, 100, 100], 4, [0, 3, 1]),
        ([0, 0, 0], [9, 1, 9], 8, [4, 1, 3]),
        ([5, 0, 0], [2, 9, 9], 8, [2, 3, 3]),
        ([5, 1, 0], [2, 3, 0], 99, [2, 3, 0]),
        ([5, 1], [2, 3], 0, [0, 0]),
    ],
)
def test_quotas_follow_the_errors_up_to_the_counts(errors, counts, total, quotas):
    log_errors = torch.tensor(errors, dtype=torch.float64).log().clamp(min=NO_ERROR)
    assert water_fill(log_errors, torch.tensor(counts), torch.tensor([total])).tolist() == quotas


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.floats(-300, 300) | st.just(NO_ERROR), st.integers(0, 500)), min_size=1, max_size=40),
    st.integers(0, 3000),
)
def test_quotas_sum_to_the_total_and_respect_the_counts(clusters, total):
    log_errors, counts = map(torch.tensor, zip(*clusters, strict=True))
    quotas = water_fill(log_errors, counts, torch.tensor([total]))
    assert quotas.sum() == min(total, counts.sum())
    assert ((quotas >= 0) & (quotas <= counts)).all()


@pytest.mark.parametrize(
    ("budget", "clusters", "exact_rows"), [(0.01, 64, 216), (0.03, 192, 679), (0.05, 192, 1335), (0.1, 256, 2877)]
)
def test_the_layout_at_32k_is_the_authors(budget, clusters, exact_rows):
    layout = choose_layout(32768, 32768, budget, Settings.from_preset("paper"))
    assert (layout.num_clusters, layout.sink, layout.recent, layout.top) == (clusters, 3, 3, 9)
    assert int(budget * 32768) - 15 - 1.5 * clusters == pytest.approx(exact_rows, abs=1)


def test_a_short_prompt_is_read_whole_until_the_answer_makes_it_long_enough():
    layouts = [choose_layout(rows, 5, 0.1, Settings.from_preset()) for rows in (159, 160, 239, 240)]
    assert layouts[0] == READ_ALL
    assert [layout.fitted_len for layout in layouts[1:]] == [160, 160, 240]


@pytest.mark.parametrize(
    ("preset", "tokens", "share"),
    [
        *(("paper", *x) for x in ((1399, 1), (1400, 0.5), (7000, 0.1), (10**6, 0.03))),
        *(("default", *x) for x in ((2399, 1), (2400, 0.5), (12_000, 0.1), (10**6, 0.015))),
    ],
)
def test_the_automatic_budget_allows_some_tokens_and_never_under_a_share(preset, tokens, share):
    for budget in (None, "adaptive"):
        assert choose_layout(tokens, tokens, budget, Settings.from_preset(preset)).millionths == round(share * 1e6)
