from unittest import mock

import pytest
import torch

from tests.ahead_of_time import SHARED_BYTES, shared_bytes_by_kernel

pytest.importorskip("triton")


def launch_all(capability):
    from sinksparse_plugin.kernels import attention, error, mass, tiles

    q = torch.empty(1, 2, 1000, 128, dtype=torch.bfloat16)
    bits, is_real = torch.empty(1, 2, 8, 1, dtype=torch.uint8), torch.empty(1, 1000, dtype=torch.bool)
    with mock.patch.object(tiles, "_is_hopper", return_value=capability == 90):
        attention.hybrid_attention_triton(q, q, q, bits, 128, 16, "paper", 40, is_real[:, -40:])
        attention.hybrid_attention_triton(q, q, q, bits, 128, 16, "disjoint", 0, is_real)
        mass.block_sums_triton(q, q, is_real, 128, 1000)
        error.block_error_triton(q[:, :, :128], q, q, torch.empty(1, 128), is_real, 1000, 128, 32, True, 4.0)


@pytest.mark.parametrize("capability", [86, 90])
def test_the_kernels_compile_and_fit_shared_memory(capability):
    shared = shared_bytes_by_kernel("tests.sinksparse.test_compilation", capability)
    assert shared.keys() == {"_attention_kernel", "_error_kernel", "_list_kernel", "_mass_kernel", "_pool_kernel"}
    assert max(shared.values()) <= SHARED_BYTES[capability]
