import pytest
import torch

from openattn_plugin.cluster_index.searches import mean_shares
from openattn_plugin.cluster_index.usage import HeadShape
from tests.openattn.synthetic import Decoder, assert_index_is_true_to_its_rows, large_activations
from tests.openattn.two_level_reference import assert_pages_are_true_to_their_rows
from tests.support import error

pytestmark = pytest.mark.parametrize("preset", ["paper", "default"])


def test_reading_every_row_is_dense_attention(preset):
    valid_mask = torch.arange(403) >= torch.tensor([[0], [350], [399], [401]])
    decoder = Decoder.random(403, 400, 0.1, batch=4, valid_mask=valid_mask, preset=preset)  # Only the first is sparse.
    for _ in range(3):
        found, dense = decoder.step(), decoder.dense()
        torch.testing.assert_close(found[1:], dense[1:])
        assert error(found[0], dense[0]) > 1e-3


@pytest.mark.parametrize("budget", [0.05, 0.3])
@pytest.mark.parametrize("distinct", [1, 3])
def test_any_budget_is_dense_attention_when_each_clusters_keys_are_equal(preset, budget, distinct):
    q, v = torch.randn(1, 2, 602, 16, dtype=torch.float64), torch.randn(1, 1, 602, 16, dtype=torch.float64)
    k = torch.randn(1, 1, distinct, 16, dtype=torch.float64)[:, :, torch.arange(602) * distinct // 602]
    decoder = Decoder(q, k, v, 600, budget, preset=preset)
    for _ in range(2):
        torch.testing.assert_close(decoder.step(), decoder.dense())


def test_each_sequence_of_a_padded_batch_is_as_if_alone(preset):
    valid_mask = torch.arange(604) >= torch.tensor([[0], [333]])
    batch = Decoder.random(604, 600, 0.1, valid_mask=valid_mask, preset=preset)
    alone = Decoder(*(x[1:, :, 333:] for x in (batch.q, batch.k, batch.v)), 267, 0.1, preset=preset)
    for _ in range(4):
        torch.testing.assert_close(batch.step()[1:], alone.step())


def test_over_a_long_answer_the_index_stays_true_and_the_budget_holds(preset):
    valid_mask = torch.rand(2, 1100) < torch.tensor([[1.0], [0.9]])
    decoder = Decoder.random(1100, 200, 0.1, kv_heads=1, valid_mask=valid_mask, preset=preset)
    for _ in range(900):
        decoder.usage.zero_()
        decoder.step()
        rows_read, _ = mean_shares(decoder.usage, 1, HeadShape(2, 16, 8), decoder.settings)
        assert 0.09 < rows_read <= 0.1 + 1e-6
    (assert_index_is_true_to_its_rows if preset == "paper" else assert_pages_are_true_to_their_rows)(decoder)
    assert decoder.layouts[0].fitted_len == 1012


def test_float16_is_right_with_activations_in_the_thousands(preset):
    halves = [x.half() for x in large_activations(301)]
    found, exact = (
        Decoder(*(x.to(dtype) for x in halves), 300, 0.1, preset=preset) for dtype in (torch.half, torch.double)
    )
    assert error(found.step(), exact.step()) < 0.01
