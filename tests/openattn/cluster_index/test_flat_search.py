import pytest
import torch

from openattn_plugin.cluster_index.flat.allocation import error_gate, water_fill
from openattn_plugin.cluster_index.flat.selection import scan_codes, select_torch
from openattn_plugin.cluster_index.usage import new_usage
from tests.openattn.synthetic import Decoder


def chosen_rows(decoder):
    q = decoder.query * decoder.scale
    rows, _ = select_torch(q, decoder.index, *decoder.state, new_usage(q))
    return [[own[own >= 0] for own in sequence] for sequence in rows]


@pytest.mark.parametrize("proxies", [True, False])
def test_a_proxy_is_as_many_copies_of_its_mean_row_as_it_stands_for(proxies):
    decoder = Decoder.random(503, 500, 0.2, proxies=proxies)
    for _ in range(3):
        torch.testing.assert_close(decoder.step(), decoder.with_copies_of_mean_rows(chosen_rows(decoder)))


def test_the_rows_are_those_that_the_method_names():
    decoder = Decoder.random(701, 700, 0.15, batch=1)
    decoder.step()
    clusters = decoder.layouts[0].num_clusters
    scores = scan_codes(decoder.query, decoder.codebook, decoder.index.codes)[0].tolist()
    for head, found in enumerate(chosen_rows(decoder)[0]):
        q, k, _ = decoder.rows_of(0, head)
        ranked = sorted(range(1, 700), key=lambda row: (-scores[head][row], row))
        labels = decoder.index.labels[0, head].tolist()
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
    scores = scan_codes(decoder.query, decoder.codebook, decoder.index.codes)[0, 0]
    assert torch.corrcoef(torch.stack([scores[1:499], k[1:499] @ q]))[0, 1] > 0.9995


def test_ties_go_to_the_earlier_position():
    decoder = Decoder(*torch.ones(3, 1, 1, 301, 16, dtype=torch.float64), 300, 0.1)
    decoder.step()
    assert sorted(chosen_rows(decoder)[0][0].tolist()) == [*range(21), 300]  # 30 rows, less 1.5 for 5 clusters.
