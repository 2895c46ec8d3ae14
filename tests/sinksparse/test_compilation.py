from unittest import mock

import pytest
import torch

from sinksparse_plugin.attention.layer import attend_projections
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.selection.attention import attend_selected
from sparseattn_core.block_sparse.attention import attend
from sparseattn_core.block_sparse.block_mask import BlockMask
from sparseattn_core.block_sparse.causal import attend_causally
from sparseattn_core.block_sparse.pattern import Pattern
from tests.ahead_of_time import CAPABILITIES, SHARED_BYTES, compiled_kernels, kernels_defined_in

pytest.importorskip("triton")
WIDEST_PRODUCTS = {90: "wgmma", 100: "tcgen05"}
_WITH_VALUES = "attention_kernel", "corrections_kernel"
_WITH_PRODUCTS = (
    *_WITH_VALUES,
    *(f"{x}_kernel" for x in ("mass", "error", "masses", "anchors", "features", "sample", "halve", "int8")),
)


def launch_all(capability):
    from sinksparse_plugin.kernels import error, mass, padding
    from sparseattn_core.block_sparse.kernels import attention, tiles

    q, angles = torch.zeros(1, 2, 1000, 128, dtype=torch.bfloat16), torch.empty(1, 1000, 64)
    mask, valid_mask = BlockMask(torch.ones(1, 2, 8, 1, dtype=torch.uint8)), torch.empty(1, 1000, dtype=torch.bool)
    given = Projections(*[q.transpose(1, 2)] * 3, angles, angles, *torch.empty(2, 256), 1e-6)
    pattern = Pattern(block_size=128, group_size=32, compensation="disjoint")

    def every_tile(tuner, *arguments, config, **keywords):
        tuner.fn.run(*arguments, **keywords, **config.all_kwargs())
        return [0.0]

    with (
        mock.patch.object(tiles, "_capability", return_value=divmod(capability, 10)),
        mock.patch.object(attention, "hopper_kernel_works", return_value=capability == 90),
        mock.patch.object(type(attention._tuned_kernel), "_bench", every_tile),
        mock.patch.object(attention._tuned_kernel, "cache_results", False),
    ):
        attend_projections(given, torch.arange(1000).int(), mask, pattern, 40, valid_mask[:, -40:], "triton", True)
        int8, fp8 = (pattern.model_copy(update=x) for x in ({"int8_qk": True}, {"precision": "8bit"}))
        attend(*[q.half()] * 3, mask, fp8.model_copy(update={"compensation": "paper"}), 0, valid_mask, "triton")
        with mock.patch("torch.Tensor.new_empty", torch.Tensor.new_zeros):  # No kernel runs to fill them.
            attend_selected(q, q, q, 0.3, fp8, 40, valid_mask[:, -40:], "triton")
            if capability == 90:  # The only card that has FP8, and is faster without it.
                attend_selected(q, q, q, 0.3, int8, 0, valid_mask, "triton")
        attend_causally(q[0], q[0, :1], q[0, :1], torch.zeros(2, 8, 8, dtype=torch.bool), 0.1, "triton")
    padding.is_product(valid_mask[:, None].repeat(1, 1000, 1), valid_mask, valid_mask)
    mass.block_sums_triton(q, q, valid_mask, 128, 1000)
    error.block_error_triton(q[:, :, :128], q, q, torch.empty(1, 128), valid_mask, 1000, 128, 32, True, 4.0)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_kernels_compile_use_tensor_cores_and_fit_shared_memory_at_every_tile(capability):
    kernels = compiled_kernels("tests.sinksparse.test_compilation", capability)
    absent = {"_hopper_attention_kernel": capability != 90, "_fp8_kernel": capability < 89}
    expected = {name for name in kernels_defined_in("sinksparse_plugin", "sparseattn_core") if not absent.get(name)}
    assert {kernel.name for kernel in kernels} == expected
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_BYTES[capability], kernel
        products = "mma" if kernel.name == "_halve_kernel" else WIDEST_PRODUCTS.get(capability, "mma")
        if kernel.name.endswith(_WITH_PRODUCTS):  # The wide ones need four warps.
            assert kernel.products in (products, "mma" if capability == 100 else products), kernel
    has_fp8 = {kernel.name for kernel in kernels if kernel.multiplies_fp8}
    assert has_fp8 == ({name for name in expected if name.endswith(_WITH_VALUES)} if capability >= 89 else set())
