import pytest
import torch

from openattn_plugin.ops.allocation import error_gate, water_fill
from openattn_plugin.ops.selection_torch import scan_codes, select_torch
from openattn_plugin.ops.usage import Heads, mean_shares, new_usage
from tests.openattn.synthetic import Decoder, assert_index_is_true_to_its_rows
from tests.support import error


def chosen_rows(decoder):
    layer, q = decoder.layer, decoder.query * decoder.scale
    rows, _ = select_torch(q, layer.storage, decoder.is_real, layer.codebook, layer.index, new_usage(q))
    return [[own[own >= 0] for own in sequence] for sequence in rows]


@pytest.mark.parametrize("proxies", [True, False])
def test_a_proxy_is_as_many_copies_of_its_mean_row_as_it_stands_for(proxies):
    decoder = Decoder.random(503, 500, 0.2, proxies=proxies)
    for _ in range(3):
        torch.testing.assert_close(decoder.step(), decoder.with_copies_of_mean_rows(chosen_rows(decoder)))


def test_the_rows_are_those_that_the_method_names():
    decoder = Decoder.random(701, 700, 0.15, batch=1)
    decoder.step()
    layer, clusters = decoder.layer, decoder.layer.plan.layouts[0].clusters
    scores = scan_codes(decoder.query, layer.codebook, layer.index.codes)[0].tolist()
    for head, found in enumerate(chosen_rows(decoder)[0]):
        q, k, _ = decoder.rows_of(0, head)
        ranked = sorted(range(1, 700), key=lambda row: (-scores[head][row], row))
        labels = layer.index.labels[0, head].tolist()
        members = [[row for row in ranked[9:] if labels[row] == cluster] for cluster in range(clusters)]
        counts = torch.tensor([len(rows) for rows in members])
        sums = (torch.stack([x[rows].sum(0) for rows in members]) for x in (k, k.square()))
        total = int(0.15 * 701 - 2 - 9 - 1.5 * clusters)
        quotas = water_fill(error_gate(q, counts, *sums), counts, torch.tensor([total])).tolist()
        best = [row for rows, quota in zip(members, quotas, strict=True) for row in rows[:quota]]
        assert sorted(found.tolist()) == sorted([0, 700, *ranked[:9], *best])


def test_scores_rank_rows_as_their_logits_do_at_full_rank():
    decoder = Decoder.random(501, 500, 0.2, batch=1, kv_heads=1, group=1)
    decoder.step()
    q, k, _ = decoder.rows_of(0, 0)
    scores = scan_codes(decoder.query, decoder.layer.codebook, decoder.layer.index.codes)[0, 0]
    assert torch.corrcoef(torch.stack([scores[1:499], k[1:499] @ q]))[0, 1] > 0.9995


def test_reading_every_row_is_dense_attention():
    is_real = torch.arange(403) >= torch.tensor([[0], [350], [399], [401]])
    decoder = Decoder.random(403, 400, 0.1, batch=4, is_real=is_real)  # Only the first is long enough to be sparse.
    for _ in range(3):
        found, dense = decoder.step(), decoder.dense()
        torch.testing.assert_close(found[1:], dense[1:])
        assert error(found[0], dense[0]) > 1e-3


@pytest.mark.parametrize("budget", [0.05, 0.3])
@pytest.mark.parametrize("distinct", [1, 3])
def test_any_budget_is_dense_attention_when_each_clusters_keys_are_equal(budget, distinct):
    q, v = torch.randn(1, 2, 602, 16, dtype=torch.float64), torch.randn(1, 1, 602, 16, dtype=torch.float64)
    k = torch.randn(1, 1, distinct, 16, dtype=torch.float64)[:, :, torch.arange(602) * distinct // 602]
    decoder = Decoder(q, k, v, 600, budget)
    for _ in range(2):
        torch.testing.assert_close(decoder.step(), decoder.dense())


def test_ties_go_to_the_earlier_position():
    decoder = Decoder(*torch.ones(3, 1, 1, 301, 16, dtype=torch.float64), 300, 0.1)
    decoder.step()
    assert sorted(chosen_rows(decoder)[0][0].tolist()) == [*range(21), 300]  # 30 rows, less 1.5 for 5 clusters.


def test_each_sequence_of_a_padded_batch_is_as_if_alone():
    is_real = torch.arange(604) >= torch.tensor([[0], [333]])
    batch = Decoder.random(604, 600, 0.1, is_real=is_real)
    alone = Decoder(*(x[1:, :, 333:] for x in (batch.q, batch.k, batch.v)), 267, 0.1)
    for _ in range(4):
        torch.testing.assert_close(batch.step()[1:], alone.step())


def test_over_a_long_answer_the_index_stays_true_and_the_budget_holds():
    is_real = torch.rand(2, 1100) < torch.tensor([[1.0], [0.9]])
    decoder = Decoder.random(1100, 200, 0.1, kv_heads=1, is_real=is_real, preset="default")
    for _ in range(900):
        decoder.usage.zero_()
        decoder.step()
        rows_read, _ = mean_shares(decoder.usage, 1, Heads(2, 16, 8), decoder.settings)
        assert 0.09 < rows_read <= 0.1 + 1e-6
    assert_index_is_true_to_its_rows(decoder)
    assert decoder.layer.plan.layouts[0].fitted_rows == 1012


def test_float16_stays_finite_with_activations_in_the_thousands():
    decoder = Decoder.random(301, 300, 0.1)
    decoder = Decoder(decoder.q.half(), (2000 * decoder.k).half(), (5000 * decoder.v).half(), 300, 0.1)
    assert decoder.step().isfinite().all()
