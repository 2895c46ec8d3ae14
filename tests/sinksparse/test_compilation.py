from unittest import mock

import pytest
import torch

from sinksparse_plugin.kernels.block_mask import BlockMask
from sinksparse_plugin.ops.attention import attend, attend_projections
from sinksparse_plugin.ops.pattern import Pattern
from sinksparse_plugin.ops.projections import Projections
from tests.ahead_of_time import SHARED_BYTES, shared_bytes_by_kernel

pytest.importorskip("triton")


def launch_all(capability):
    from sinksparse_plugin.kernels import attention, error, mass, tiles

    q, angles = torch.zeros(1, 2, 1000, 128, dtype=torch.bfloat16), torch.empty(1, 1000, 64)
    mask, is_real = BlockMask(torch.ones(1, 2, 8, 1, dtype=torch.uint8)), torch.empty(1, 1000, dtype=torch.bool)
    given = Projections(*[q.transpose(1, 2)] * 3, angles, angles, *torch.empty(2, 256), 1e-6)
    pattern = Pattern(block_size=128, group_size=32, compensation="disjoint")

    def every_tile(tuner, *arguments, config, **keywords):
        tuner.fn.run(*arguments, **keywords, **config.all_kwargs())
        return [0.0]

    with (
        mock.patch.object(tiles, "is_hopper", return_value=capability == 90),
        mock.patch.object(attention, "hopper_kernel_works", return_value=capability == 90),
        mock.patch.object(type(attention._tuned_kernel), "_bench", every_tile),
        mock.patch.object(attention._tuned_kernel, "cache_results", False),
    ):
        attend_projections(given, torch.arange(1000), mask, pattern, 40, is_real[:, -40:], "triton")
        others = pattern.model_copy(update={"compensation": "paper", "int8_qk": True})
        attend(*[q.half()] * 3, mask, others, 0, is_real, "triton")
    mass.block_sums_triton(q, q, is_real, 128, 1000)
    error.block_error_triton(q[:, :, :128], q, q, torch.empty(1, 128), is_real, 1000, 128, 32, True, 4.0)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_kernels_compile_and_fit_shared_memory_at_every_tile(capability):
    shared = shared_bytes_by_kernel("tests.sinksparse.test_compilation", capability)
    names = "attention", "bias", "error", "list", "mass", "pool", "projections", "round"
    names += ("hopper_attention",) * (capability == 90)
    assert shared.keys() == {f"_{name}_kernel" for name in names}
    assert max(shared.values()) <= SHARED_BYTES[capability]
