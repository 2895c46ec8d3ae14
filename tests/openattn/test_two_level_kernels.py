"""The default's Triton kernels: compiled where there is a GPU, and in the interpreter elsewhere."""

import pytest
import torch

from openattn_plugin.cluster_index.two_level.attention import attend_torch
from openattn_plugin.cluster_index.usage import new_usage
from openattn_plugin.kernels.constants import PAGE_SIZE
from tests.openattn.synthetic import Decoder, large_activations
from tests.openattn.two_level_reference import assert_pages_are_true_to_their_rows, with_proxies
from tests.support import DEVICE, KERNEL_DTYPES, error

pytest.importorskip("triton")


def decoder_on_triton(rows, prompt, budget, dtype=torch.float16, **options):
    shape = {"batch": 1, "kv_heads": 1, "group": 2, "size": 64, **options}
    return Decoder.random(rows, prompt, budget, to=(DEVICE, dtype), backend="triton", preset="default", **shape)


def positions_chosen(decoder, choice, sequence, kv_head):
    from openattn_plugin.kernels.two_level.records import RECORD_BITS

    index, (listed, chosen, taken) = decoder.index, (x[sequence, kv_head].long() for x in choice)
    splits, found = int(index.layouts[sequence, 2]), [index.fixed_positions(decoder.state[1])[sequence, 0]]
    for split in range(splits):
        items, places = chosen[split::splits][: taken[split]], PAGE_SIZE // splits
        slots = (listed[items // places] >> RECORD_BITS.value) * PAGE_SIZE + split * places + items % places
        found.append(index.positions[sequence, kv_head, slots])
    return torch.cat(found)[torch.cat(found) >= 0]


def check_step(decoder):
    """The kernels choose the PyTorch path's rows, but for the odd near tie, and are right for those they chose."""
    out = decoder.step()
    q, index, usages = decoder.query, decoder.index, [new_usage(decoder.q) for _ in range(2)]
    again, choice = index.run_kernels(q, decoder.scale, *decoder.state, usages[0])
    assert torch.equal(again, out)
    _, expected = attend_torch(q.float() * decoder.scale, index, *decoder.state, usages[1])
    read = [[positions_chosen(decoder, choice, b, h) for h in range(expected.shape[1])] for b in range(len(q))]
    for own, others in zip((own for sequence in read for own in sequence), expected.flatten(0, 1), strict=True):
        found, others = set(own.tolist()), set(others[others >= 0].tolist())
        assert len(found) == len(own)
        assert len(found ^ others) <= 2 + len(others) // 50
    torch.testing.assert_close(*usages, rtol=0.05, atol=0)
    # The weights, the mean values and the result are each rounded to 16 bits once.
    assert error(out, with_proxies(decoder, read)) < torch.finfo(out.dtype).eps


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("size", "kv_heads", "group", "proxies"),
    [(64, 2, 3, True), (128, 1, 4, True), (256, 1, 1, False), (128, 1, 7, True)],
)
def test_a_step_matches_the_pytorch_path(dtype, size, kv_heads, group, proxies):
    decoder = decoder_on_triton(1114, 1111, 0.1, dtype, size=size, kv_heads=kv_heads, group=group, proxies=proxies)
    for _ in range(3):
        check_step(decoder)
    assert_pages_are_true_to_their_rows(decoder)


def test_padding_at_the_start_amid_the_rows_and_in_a_step_with_programs_shared_out_by_pages(monkeypatch):
    monkeypatch.setattr("openattn_plugin.kernels.two_level.step._FEW_HEADS", 0)
    valid_mask = torch.arange(612) >= torch.tensor([[0], [277], [590], [601]])
    valid_mask[0, 300:340] = valid_mask[1, 600] = False
    decoder = decoder_on_triton(612, 600, 0.1, batch=4, valid_mask=valid_mask)
    assert decoder.step()[3].eq(0).all()
    for _ in range(10):
        decoder.step()
    check_step(decoder)
    assert_pages_are_true_to_their_rows(decoder)


def test_sequences_with_their_own_splits_many_clusters_and_more_scores_than_a_span():
    valid_mask = torch.arange(17_001) >= torch.tensor([[0], [12_000]])
    options = {"opening_sigmas": 1e9, "most_opened": 1, "recent_rows": 70, "lloyd_rounds": 1}
    decoder = decoder_on_triton(17_001, 17_000, 0.05, batch=2, valid_mask=valid_mask, **options)
    check_step(decoder)
    assert decoder.index.layouts[:, 2].tolist() == [8, 2]


def test_the_adaptive_budget_skips_light_tokens_but_none_of_a_sequence_that_is_read_whole():
    valid_mask = torch.arange(3001) >= torch.tensor([[0], [1000]])
    decoder = decoder_on_triton(3001, 3000, "adaptive", batch=2, valid_mask=valid_mask)
    check_step(decoder)
    long, short = decoder.usage[:, 0, 0].tolist()
    assert long < 0.25  # The budget allows 0.4.
    assert short == pytest.approx(1)


def test_rows_take_new_pages_and_the_pool_follows_the_storage_as_it_grows():
    decoder = decoder_on_triton(1070, 510, 0.03)
    decoder.append(decoder.k[:, :, 510:960], decoder.v[:, :, 510:960])
    decoder.step()
    pages = decoder.index.num_pages
    decoder.append(decoder.k[:, :, 961:1068], decoder.v[:, :, 961:1068])
    for _ in range(2):
        check_step(decoder)
    assert decoder.storage.view.shape[2] > 1024
    assert decoder.index.num_pages > pages
    assert_pages_are_true_to_their_rows(decoder)


@pytest.mark.parametrize("distinct", [1, 7])
def test_huge_clusters_of_tied_rows_give_dense_attention(distinct):
    q, v = torch.randn(2, 1, 1, 3001, 64).to(DEVICE, torch.float16)
    k = torch.randn(1, 1, distinct, 64).to(q)[:, :, torch.arange(3001) * distinct // 3001]
    decoder = Decoder(q, k, v + 1, 3000, 0.05, "triton", preset="default")
    assert error(decoder.step(), decoder.dense()) < 2e-3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter reports each NaN.
@pytest.mark.parametrize("size", [2000, torch.nan])
def test_float16_is_right_with_activations_in_the_thousands_and_nan_harms_no_other_sequence(size):
    q, k, v = large_activations(302, batch=2)
    k[1] *= size / 2000
    decoder = Decoder(*(x.to(DEVICE, torch.float16) for x in (q, k, v)), 300, 0.1, "triton", preset="default")
    alone = Decoder(*(x[:1] for x in (decoder.q, decoder.k, decoder.v)), 300, 0.1, "triton", preset="default")
    for _ in range(2):
        check_step(alone)
        assert error(decoder.step()[:1], alone.decode(alone.query, alone.scale, alone.usage)) < 1e-3
