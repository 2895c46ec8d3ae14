import math

import pytest
import torch

from openattn_plugin import Settings
from openattn_plugin.cluster_index.layout import READ_ALL, choose_layout
from openattn_plugin.cluster_index.two_level.attention import attend_torch
from openattn_plugin.cluster_index.two_level.pages import count_splits, place_in_page
from openattn_plugin.cluster_index.two_level.proxies import model_unread
from openattn_plugin.cluster_index.two_level.selection import open_clusters
from openattn_plugin.cluster_index.usage import new_usage
from openattn_plugin.kernels.constants import OUTLIERS, PAGE_SIZE
from tests.openattn.synthetic import Decoder
from tests.openattn.two_level_reference import (
    assert_pages_are_true_to_their_rows,
    decoded_keys,
    members,
    with_proxies,
)
from tests.support import error


def rows_read(decoder):
    q = decoder.query * decoder.scale
    _, rows = attend_torch(q, decoder.index, *decoder.state, new_usage(q))
    return [[own[own >= 0] for own in sequence] for sequence in rows]


@pytest.mark.parametrize("proxies", [True, False])
def test_an_unread_token_has_its_proxys_logit(proxies):
    decoder = Decoder.random(503, 500, 0.2, preset="default", proxies=proxies)
    for _ in range(3):
        torch.testing.assert_close(decoder.step(), with_proxies(decoder, rows_read(decoder)))
    assert_pages_are_true_to_their_rows(decoder)


@pytest.mark.parametrize("spread", [0.5, 1.0, 1.5])
@pytest.mark.parametrize("distance", [-0.5, 0.5, 1.5, 3.0])
def test_a_proxy_has_the_weight_and_the_lean_of_normal_logits_below_the_cutoff(spread, distance):
    logits = spread * torch.special.ndtri((torch.arange(10_000) + 0.5) / 10_000)
    unread, one = logits[logits < distance * spread], torch.ones(1, 1, 1, 1)
    proxy, lean = model_unread(0 * one, spread * one, one[0], distance * spread * one)
    assert proxy.item() == pytest.approx(unread.exp().mean().log().item(), abs=0.2)
    expected = (unread.softmax(0) @ unread - unread.mean()) / spread * len(unread) / len(logits)
    assert lean.item() * spread == pytest.approx(expected.item(), abs=0.15)


def test_values_that_follow_their_keys_are_estimated_far_better_with_the_covariance():
    q, k = 0.8 * torch.randn(1, 1, 4001, 16), torch.randn(1, 1, 4001, 16)
    decoder = Decoder(q, k, k @ torch.randn(16, 16), 4000, 0.02, preset="default")
    found = error(decoder.step(), decoder.dense())
    decoder.index.covariances.zero_()
    assert found < 0.4 * error(decoder.decode(decoder.query, decoder.scale, decoder.usage), decoder.dense())


def test_under_the_adaptive_budget_a_head_reads_the_tokens_that_have_a_thousandth_of_its_weight():
    q, k, v = torch.zeros(1, 3, 6001, 16), 0.05 * torch.randn(1, 3, 6001, 16), torch.randn(1, 3, 6001, 16)
    heavy = [torch.randperm(5900)[:count] + 1 for count in (0, 40, 600)]
    for head, positions in enumerate(heavy):
        k[0, head, positions, 0] += 4
    q[..., 0] = 4
    decoder = Decoder(q, k, v, 6000, "adaptive", preset="default")
    assert error(decoder.step(), decoder.dense()) < 0.03
    for read, positions in zip(rows_read(decoder)[0], heavy, strict=True):
        assert set(read.tolist()) == {0, *positions.tolist(), *range(5993, 6001)}


@pytest.mark.parametrize(("prompt", "splits"), [(700, 1), (9000, 4)])
def test_with_every_cluster_open_each_split_reads_its_best_rows_by_their_codes(prompt, splits):
    shape = {"batch": 1, "kv_heads": 1, "group": 1}
    decoder = Decoder.random(prompt + 1, prompt, 0.1, **shape, preset="default", opening_sigmas=1e9, most_opened=1)
    decoder.step()
    (layout,) = decoder.layouts
    slots, positions, _ = members(decoder.index, 0, 0)
    logits = decoded_keys(decoder, 0, 0)[0] @ decoder.rows_of(0, 0)[0]
    found, allowance = set(rows_read(decoder)[0][0].tolist()), int(0.1 * (prompt + 1) - 1.5 * (layout.num_clusters + 1))
    expected = {*range(layout.sink), *range(prompt + 1 - layout.recent, prompt + 1)}
    share = (allowance - len(expected)) // splits
    for split in range(splits):
        own = slots % PAGE_SIZE * splits // PAGE_SIZE == split
        expected |= set(positions[own][logits[own].topk(share).indices].tolist())
    assert len(found) <= allowance
    assert len(expected - found) <= len(expected) // 50  # The scan's queries are rounded.


def test_a_group_reads_what_any_of_its_queries_needs():
    decoder = Decoder.random(2001, 2000, 0.03, batch=1, kv_heads=1, group=3, size=64, preset="default")
    needles = [300, 900, 1500]
    q, k = decoder.q.clone(), decoder.k.clone()
    k[0, 0, needles] += 2 * q[0, :, -1]
    q[0, 1] *= 3  # Its logits dwarf the others', and must not crowd out their rows.
    decoder = Decoder(q, k, decoder.v, 2000, 0.03, preset="default")
    assert error(decoder.step(), decoder.dense()) < 0.02
    assert set(needles) <= set(rows_read(decoder)[0][0].tolist())


def test_an_odd_row_joins_the_outliers_and_is_found_where_no_clusters_variance_points():
    q, k, v = torch.zeros(1, 1, 3012, 16), 0.3 * torch.randn(1, 1, 3012, 16), torch.randn(1, 1, 3012, 16)
    k[..., 1] += 14 * (torch.arange(3012) // 753)
    q[..., :-1, :] = 1
    k[0, 0, [1000, 2900], 0], q[..., -1, 0], q[..., -1, 1] = 4, 20, 1
    k[0, 0, [1000, 2900], 1] = 14  # In a cluster whose mean logit is 7 nats below the best.
    decoder = Decoder(q, k, v, 3000, 0.02, preset="default")
    for _ in range(12):
        out = decoder.step()
    _, positions, labels = members(decoder.index, 0, 0)
    assert {1000, 2900} <= set(positions[labels == OUTLIERS].tolist())
    assert error(out, decoder.dense()) < 0.02


def test_keys_that_drift_after_the_fit_are_coded_as_finely_as_the_first_that_came():
    plain = Decoder.random(2990, 2000, 0.1, batch=1, kv_heads=1)
    drift = (torch.arange(2990) - 2000).clamp(min=0)[:, None] / 50
    decoder = Decoder(plain.q, plain.k + drift, plain.v, 2000, 0.1, preset="default")
    for _ in range(990):
        decoder.step()
    _, steps = decoded_keys(decoder, 0, 0)
    assert steps[-200:].mean() < 1.1 * steps[2100:2300].mean()

    grown = decoder.index
    rebuilt = type(grown).build(decoder.codebook, *decoder.state)
    for name in ("counts", "used_clusters", "summaries"):
        torch.testing.assert_close(getattr(rebuilt, name), getattr(grown, name))


@pytest.mark.parametrize(
    ("margins", "spreads", "expected"),
    [
        ([-9, -8, -20, -20, -20], [0] * 5, [0, 1, 0, 0, 0]),  # None is near, and one holds twice the allowance.
        ([-2, -8, -8, -20, -20], [0, 1, 2, 1, 1], [1, 0, 1, 0, 0]),  # The wider of two equal means is near enough.
        ([-1, -2, -3, -4, -5], [3] * 5, [1, 1, 1, 0, 0]),  # All are near, and 60% is the most.
    ],
)
def test_clusters_open_by_need(margins, spreads, expected):
    margins, spreads = torch.tensor([[-99, *margins], [0, *spreads]], dtype=torch.float32).view(2, 1, 1, 1, 6)
    counts, allowance, real_rows = torch.tensor([[[5] + [100] * 5]]), torch.tensor([[[10]]]), torch.tensor([[[505]]])
    found = open_clusters(margins + math.log(10), spreads, counts, allowance, real_rows, Settings.from_preset())
    assert found.flatten().tolist() == [1, *expected]  # The outliers come first.


@pytest.mark.parametrize("splits", [1, 2, 8, 32])
def test_members_go_to_the_splits_in_turn(splits):
    places = place_in_page(torch.arange(PAGE_SIZE), torch.tensor(37))
    assert places.sort().values.tolist() == list(range(PAGE_SIZE))
    assert ((places * splits // PAGE_SIZE).view(-1, splits).sort().values == torch.arange(splits)).all()


def test_splits_grow_with_the_context():
    layouts = [choose_layout(rows, rows, 0.01, Settings.from_preset()) for rows in (7000, 2**15, 2**17, 2**20)]
    assert list(map(count_splits, [READ_ALL, *layouts])) == [1, 1, 8, 32, 32]


def test_a_cluster_takes_a_page_only_when_its_last_is_full_and_the_pool_has_room():
    decoder = Decoder.random(1024, 500, 0.3, batch=1, kv_heads=1, preset="default")
    for _ in range(524):
        decoder.step()
        index = decoder.index
        spans = [math.ceil(count / PAGE_SIZE) for count in index.counts.flatten().tolist()[: index.used_clusters]]
        assert index.first_pages.flatten().tolist()[: len(spans)] == [sum(spans[:n]) for n in range(len(spans))]
        assert sum(spans) <= decoder.length // PAGE_SIZE + index.counts.shape[-1] < index.num_pages


@pytest.mark.parametrize(("preset", "setting"), [("default", {"top_rows": 4}), ("paper", {"most_opened": 0.5})])
def test_a_setting_of_the_other_search_is_refused(preset, setting):
    with pytest.raises(ValueError, match=f"has no {next(iter(setting))}"):
        Settings.from_preset(preset, **setting)
