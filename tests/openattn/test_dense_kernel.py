import pytest
import torch
import torch.nn.functional as F

from openattn_plugin.kv_cache.storage import ContiguousStorage
from tests.support import DEVICE, KERNEL_DTYPES, assert_as_good_as

pytest.importorskip("triton")


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("rows", "kv_heads", "group", "size", "window"),
    [(2, 1, 1, 64, None), (129, 1, 7, 128, None), (333, 2, 3, 64, None), (333, 1, 2, 256, 200), (40, 1, 2, 64, 41)],
)
def test_a_dense_step_appends_its_row_and_sees_only_valid_rows_in_its_window(
    dtype, rows, kv_heads, group, size, window
):
    from openattn_plugin.kernels.dense import dense_step_triton

    q = torch.randn(2, kv_heads * group, size).to(DEVICE, dtype)
    k, v = torch.randn(2, 2, kv_heads, rows, size).to(DEVICE, dtype)
    valid_mask, storage = (
        (torch.arange(rows) >= torch.tensor([[0], [rows // 2]])).to(DEVICE),
        ContiguousStorage.empty_like(k),
    )
    storage.reserve(0, rows)
    kv, seq_lens = storage.view, torch.tensor([rows] * 2, dtype=torch.int32, device=DEVICE)
    kv.keys[:] = kv.values[:] = torch.nan
    storage.write(0, k[:, :, :-1], v[:, :, :-1])
    found = dense_step_triton(
        q, (k[:, :, -1].contiguous(), v[:, :, -1].contiguous()), size**-0.5, kv, seq_lens, valid_mask, None, window
    )
    valid_mask = valid_mask & (torch.arange(rows, device=DEVICE) >= rows - (window or rows))

    def attention(dtype):
        keys, values = (x.to(dtype).repeat_interleave(group, dim=1) for x in (k, v))
        logits = (q[:, :, None].to(dtype) @ keys.mT * size**-0.5).where(valid_mask[:, None, None], -torch.inf)
        return (F.softmax(logits, -1) @ values)[:, :, 0]

    assert_as_good_as(found, attention(dtype), attention(torch.float64))
    assert torch.equal(kv.keys[:, :, :rows], k)
