"""The default's Triton kernels: compiled where there is a GPU, and in the interpreter elsewhere."""

import pytest
import torch

from openattn_plugin.kernels.constants import PAGE_ROWS
from openattn_plugin.ops.two_level.attention import attend_torch
from openattn_plugin.ops.usage import new_usage
from tests.openattn.paged import assert_pages_are_true_to_their_rows, with_mean_logits
from tests.openattn.synthetic import Decoder
from tests.support import DEVICE, KERNEL_DTYPES, error

pytest.importorskip("triton")


def decoder_on_triton(rows, prompt, budget, dtype=torch.float16, **options):
    shape = {"batch": 1, "kv_heads": 1, "group": 2, "size": 64, **options}
    return Decoder.random(rows, prompt, budget, to=(DEVICE, dtype), backend="triton", preset="default", **shape)


def positions_chosen(decoder, choice, sequence, kv_head):
    from openattn_plugin.kernels.two_level.records import RECORD_BITS

    index, (listed, chosen, taken) = decoder.layer.index, (x[sequence, kv_head].long() for x in choice)
    strata, found = int(index.layouts[sequence, 2]), [index.edge_rows(decoder.rows)[sequence, 0]]
    for stratum in range(strata):
        items, places = chosen[stratum::strata][: taken[stratum]], PAGE_ROWS // strata
        slots = (listed[items // places] >> RECORD_BITS.value) * PAGE_ROWS + stratum * places + items % places
        found.append(index.positions[sequence, kv_head, slots])
    return torch.cat(found)[torch.cat(found) >= 0]


def check_step(decoder):
    """The kernels choose the PyTorch path's rows, but for the odd near tie, and are right for those they chose."""
    from openattn_plugin.kernels.two_level.step import step_triton

    out = decoder.step()
    q, index, usages = decoder.query, decoder.layer.index, [new_usage(decoder.q) for _ in range(2)]
    again, choice = step_triton(q, decoder.scale, decoder.rows, index, usages[0], decoder.settings)
    assert torch.equal(again, out)
    _, expected = attend_torch(q.float() * decoder.scale, decoder.rows, index, usages[1], decoder.settings)
    read = [[positions_chosen(decoder, choice, b, h) for h in range(expected.shape[1])] for b in range(len(q))]
    for own, others in zip((own for sequence in read for own in sequence), expected.flatten(0, 1), strict=True):
        found, others = set(own.tolist()), set(others[others >= 0].tolist())
        assert len(found) == len(own)
        assert len(found ^ others) <= 2 + len(others) // 50
    torch.testing.assert_close(*usages, rtol=0.05, atol=0)
    # The weights, the mean values and the result are each rounded to 16 bits once.
    assert error(out, with_mean_logits(decoder, read)) < torch.finfo(out.dtype).eps


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("size", "kv_heads", "group", "proxies"),
    [(64, 2, 3, True), (128, 1, 4, True), (64, 2, 1, False), (128, 1, 7, True)],
)
def test_a_step_matches_the_pytorch_path(dtype, size, kv_heads, group, proxies):
    decoder = decoder_on_triton(1114, 1111, 0.1, dtype, size=size, kv_heads=kv_heads, group=group, proxies=proxies)
    for _ in range(3):
        check_step(decoder)
    assert_pages_are_true_to_their_rows(decoder)


def test_padding_at_the_start_amid_the_rows_and_in_a_step_with_programs_shared_out_by_pages(monkeypatch):
    monkeypatch.setattr("openattn_plugin.kernels.two_level.step._FEW_HEADS", 0)
    is_real = torch.arange(612) >= torch.tensor([[0], [277], [590], [601]])
    is_real[0, 300:340] = is_real[1, 600] = False
    decoder = decoder_on_triton(612, 600, 0.1, batch=4, is_real=is_real)
    assert decoder.step()[3].eq(0).all()
    for _ in range(10):
        decoder.step()
    check_step(decoder)
    assert_pages_are_true_to_their_rows(decoder)


def test_sequences_with_their_own_strata_many_clusters_and_more_scores_than_a_span():
    is_real = torch.arange(17_001) >= torch.tensor([[0], [12_000]])
    options = {"opening_sigmas": 1e9, "most_opened": 1, "recent_rows": 70, "lloyd_rounds": 1}
    decoder = decoder_on_triton(17_001, 17_000, 0.05, batch=2, is_real=is_real, **options)
    check_step(decoder)
    assert decoder.layer.index.layouts[:, 2].tolist() == [4, 1]


def test_rows_take_new_pages_and_the_pool_follows_the_storage_as_it_grows():
    decoder = decoder_on_triton(1070, 510, 0.03)
    decoder.layer.update(decoder.k[:, :, 510:960], decoder.v[:, :, 510:960])
    decoder.step()
    pages = decoder.layer.index.pool
    decoder.layer.update(decoder.k[:, :, 961:1068], decoder.v[:, :, 961:1068])
    for _ in range(2):
        check_step(decoder)
    assert decoder.layer.storage.capacity > 1024
    assert decoder.layer.index.pool > pages
    assert_pages_are_true_to_their_rows(decoder)


@pytest.mark.parametrize("distinct", [1, 7])
def test_huge_clusters_of_tied_rows_give_dense_attention(distinct):
    q, v = torch.randn(2, 1, 1, 3001, 64).to(DEVICE, torch.float16)
    k = torch.randn(1, 1, distinct, 64).to(q)[:, :, torch.arange(3001) * distinct // 3001]
    decoder = Decoder(q, k, v + 1, 3000, 0.05, "triton", preset="default")
    assert error(decoder.step(), decoder.dense()) < 2e-3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter reports each NaN.
@pytest.mark.parametrize("size", [2000, torch.nan])
def test_float16_stays_finite_with_activations_in_the_thousands_and_nan_harms_no_other_sequence(size):
    plain = Decoder.random(302, 300, 0.1, batch=2, kv_heads=1, group=1, size=64)
    sizes = torch.tensor([2000, size]).view(2, 1, 1, 1)
    q, k, v = (x.to(DEVICE, torch.float16) for x in (plain.q, sizes * plain.k, 5000 * plain.v))
    decoder = Decoder(q, k, v, 300, 0.1, "triton", preset="default")
    for _ in range(2):
        assert decoder.step()[sizes.flatten().isfinite()].isfinite().all()
