import pytest
import torch
import torch.nn.functional as F

from openattn_plugin.ops.storage import Storage
from tests.support import DEVICE, KERNEL_DTYPES, assert_as_good_as

pytest.importorskip("triton")


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(("rows", "kv_heads", "group", "size"), [(2, 1, 1, 64), (129, 1, 7, 128), (333, 2, 3, 64)])
def test_a_dense_step_appends_its_row_and_sees_neither_padding_nor_unused_rows(dtype, rows, kv_heads, group, size):
    from openattn_plugin.kernels.dense import dense_step_triton

    q = torch.randn(2, kv_heads * group, size).to(DEVICE, dtype)
    k, v = torch.randn(2, 2, kv_heads, rows, size).to(DEVICE, dtype)
    is_real, storage = (torch.arange(rows) >= torch.tensor([[0], [rows // 2]])).to(DEVICE), Storage(k)
    storage.append(k[:, :, :-1], v[:, :, :-1])
    storage.keys[:, :, rows - 1 :] = storage.values[:, :, rows - 1 :] = torch.nan
    found = dense_step_triton(q, k[:, :, -1].contiguous(), v[:, :, -1].contiguous(), size**-0.5, storage, is_real)

    def attention(dtype):
        keys, values = (x.to(dtype).repeat_interleave(group, dim=1) for x in (k, v))
        logits = (q[:, :, None].to(dtype) @ keys.mT * size**-0.5).where(is_real[:, None, None], -torch.inf)
        return (F.softmax(logits, -1) @ values)[:, :, 0]

    assert_as_good_as(found, attention(dtype), attention(torch.float64))
    assert int(storage.device_length) == rows
    assert torch.equal(storage.keys[:, :, :rows], k)
