"""The paper's Triton kernels: compiled where there is a GPU, and in the interpreter elsewhere."""

from unittest import mock

import pytest
import torch

from openattn_plugin.cluster_index.flat.selection import select_torch
from openattn_plugin.cluster_index.usage import new_usage
from tests.openattn.synthetic import Decoder, assert_index_is_true_to_its_rows, large_activations
from tests.support import DEVICE, KERNEL_DTYPES, assert_as_good_as

pytest.importorskip("triton")
HALF = DEVICE, torch.float16


def check_step(decoder):
    """The kernels choose the PyTorch path's rows, but for the odd near tie, and are right for those they chose."""
    out = decoder.step()
    q, usages = decoder.query, [new_usage(decoder.q) for _ in range(2)]
    again, rows, used = decoder.index.run_kernels(q, decoder.scale, *decoder.state, usages[0])
    assert torch.equal(again, out)
    rows = [
        [own[:n][own[:n] >= 0].long() for own, n in zip(*pair, strict=True)] for pair in zip(rows, used, strict=True)
    ]
    expected, _ = select_torch(q.float() * decoder.scale, decoder.index, *decoder.state, usages[1])
    for own, others in zip((own for sequence in rows for own in sequence), expected.flatten(0, 1), strict=True):
        others = set(others[others >= 0].tolist())
        assert len(own) == len(set(own.tolist())) == len(others)
        assert len(others - set(own.tolist())) <= len(others) // 50
    torch.testing.assert_close(*usages, rtol=0.05, atol=0)
    exact = decoder.with_copies_of_mean_rows(rows)
    assert_as_good_as(out, exact.to(out.dtype), exact)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("size", "kv_heads", "group", "proxies"), [(64, 2, 3, True), (128, 1, 4, True), (256, 1, 1, False)]
)
def test_a_step_matches_the_pytorch_path(dtype, size, kv_heads, group, proxies):
    shape = {"batch": 1, "kv_heads": kv_heads, "group": group, "size": size}
    decoder = Decoder.random(1114, 1111, 0.1, **shape, to=(DEVICE, dtype), backend="triton", proxies=proxies)
    for _ in range(2):
        check_step(decoder)
    assert_index_is_true_to_its_rows(decoder)


def test_padding_at_the_start_amid_the_rows_and_in_a_step():
    valid_mask = torch.arange(610) >= torch.tensor([[0], [277], [590], [601]])
    valid_mask[0, 300:340] = valid_mask[1, 600] = False
    shape = {"batch": 4, "kv_heads": 1, "group": 1, "size": 64}
    decoder = Decoder.random(610, 600, 0.1, **shape, to=HALF, backend="triton", valid_mask=valid_mask)
    assert decoder.step()[3].eq(0).all()
    for _ in range(2):
        check_step(decoder)
    assert_index_is_true_to_its_rows(decoder)


@pytest.mark.parametrize("distinct", [1, 7])
def test_huge_clusters_of_tied_rows(distinct):
    q, v = torch.randn(2, 1, 1, 5001, 64).to(*HALF)
    k = torch.randn(1, 1, distinct, 64).to(*HALF)[:, :, torch.randint(distinct, (5001,))]
    with mock.patch("openattn_plugin.cli.timing.layer.choose_layout", wraps=few_clusters):
        check_step(Decoder(q, k, v, 5000, 0.4, "triton"))


def few_clusters(*arguments):
    from openattn_plugin.cluster_index.layout import choose_layout

    return choose_layout(*arguments)._replace(num_clusters=2)


def test_the_member_lists_move_apart_and_follow_the_storage_as_it_grows():
    shape = {"batch": 1, "kv_heads": 1, "group": 2, "size": 64}
    decoder = Decoder.random(1030, 510, 0.1, **shape, to=HALF, backend="triton")
    decoder.append(decoder.k[:, :, 510:1020], decoder.v[:, :, 510:1020])
    for _ in range(6):
        check_step(decoder)
    assert decoder.storage.view.shape[2] > 1024
    assert_index_is_true_to_its_rows(decoder)


def test_many_clusters_and_tiles():
    shape = {"batch": 1, "kv_heads": 1, "group": 1, "size": 64}
    decoder = Decoder.random(9001, 9000, 0.05, **shape, to=HALF, backend="triton", recent_rows=16, lloyd_rounds=1)
    with mock.patch("openattn_plugin.kernels.flat.scan._PROGRAMS", 4):
        check_step(decoder)


def test_lloyds_rounds_match_the_pytorch_path():
    from openattn_plugin.cluster_index.kmeans import fit_centroids

    points = torch.randn(2, 2100, 16, device=DEVICE) + 20 * torch.eye(16, device=DEVICE)[torch.arange(2100) // 420]
    found, expected = (fit_centroids(points, 5, 2, backend) for backend in ("triton", "torch"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0.02)


def test_float16_is_right_with_activations_in_the_thousands():
    check_step(Decoder(*(x.to(*HALF) for x in large_activations(301)), 300, 0.1, "triton"))
