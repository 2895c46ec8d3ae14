import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import sinksparse_plugin as sinksparse
from tests.sinksparse.reference import random_mask
from tests.sinksparse.tiny import Wan, ZImage, calibrated
from tests.support import DEVICE, error, needs_gpu


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize("compiles_first", [True, False])
def test_one_graph_serves_every_layer_phase_and_run_and_another_every_dense_call(compiler, compiles_first):
    model, timesteps = Wan.model(layers=3), (900, 700, 500)
    with sinksparse.Calibration(model, block_size=16) as calibration:
        stock, *_ = [Wan.call(model, timestep=timestep) for timestep in timesteps]
    masks = calibration.masks()
    with sinksparse.apply(model, masks):
        expected = [Wan.call(model, timestep=timestep) for timestep in (*timesteps, 100)]  # No masks cover the last.
    if compiles_first:
        model.compile_repeated_blocks(backend=compiler, fullgraph=True)
        torch.testing.assert_close(Wan.call(model, timestep=900), stock)
    for turn in range(2):
        with sinksparse.apply(model, masks) as run:
            if not compiles_first and turn == 0:
                model.compile_repeated_blocks(backend=compiler, fullgraph=True)
            torch.testing.assert_close([Wan.call(model, timestep=step) for step in (*timesteps, 100)], expected)
            with run.paused():
                torch.testing.assert_close(Wan.call(model, timestep=900), stock)
        report = run.report()
        assert (report.sparse_calls, report.selected_calls, report.dense_reasons) == (12, 3, {"the run is paused": 3})
    assert compiler.frame_count == 2 + compiles_first
    torch.testing.assert_close(Wan.call(model, timestep=900), stock)


def test_a_new_length_of_caption_compiles_nothing_once_two_have_been_seen(compiler):
    model = ZImage.model()
    masks, images = calibrated(ZImage, model), [torch.randn(4, 1, 26, 30)]
    captions, counts = [torch.randn(length, 8) for length in (5, 40, 70, 130)], []
    with sinksparse.apply(model, masks) as run:
        expected = [model(images, torch.tensor([0.4]), [caption]).sample for caption in captions]
        model.compile_repeated_blocks(backend=compiler, fullgraph=True)
        for caption, own in zip(captions, expected, strict=True):
            torch.testing.assert_close(model(images, torch.tensor([0.4]), [caption]).sample, own)
            counts.append(compiler.frame_count)
    assert counts[1] == counts[3]
    assert run.report().sparse_calls == 2 * len(captions) * ZImage.sparse_layers


@pytest.mark.parametrize("compiles_first", [True, False])
def test_a_whole_model_compiles_as_one_graph(compiler, compiles_first):
    model = Wan.model()
    masks, compiled = calibrated(Wan, model), torch.compile(model, backend=compiler, fullgraph=True)
    with sinksparse.apply(model, masks):
        expected = Wan.call(model)
    if compiles_first:
        Wan.call(compiled)
    with sinksparse.apply(compiled, masks) as run:
        for timestep in (610, 600):
            found = Wan.call(compiled, timestep=timestep)
    torch.testing.assert_close(found, expected)
    assert (run.report().sparse_calls, compiler.frame_count) == (4, 1 + compiles_first)


def test_a_compiled_model_calibrates_as_an_eager_one_and_gives_gradients(compiler):
    model = Wan.model()
    masks, weight = calibrated(Wan, model), model.blocks[0].attn1.to_k.weight.requires_grad_()
    with sinksparse.apply(model, masks):
        expected = torch.autograd.grad(Wan.call(model).square().sum(), weight)
        model.compile_repeated_blocks(backend=compiler)
        torch.testing.assert_close(torch.autograd.grad(Wan.call(model).square().sum(), weight), expected)
    model.compile_repeated_blocks(backend=compiler, fullgraph=True)
    with torch.no_grad():
        assert torch.equal(calibrated(Wan, model).bits[0], masks.bits[0])


def test_a_copy_of_a_patched_model_compiles_on_its_own(compiler):
    model = Wan.model()
    with sinksparse.apply(model, calibrated(Wan, model)):
        expected, other = Wan.call(model), copy.deepcopy(model)
    other.compile_repeated_blocks(backend=compiler, fullgraph=True)
    torch.testing.assert_close(Wan.call(other), expected)


@pytest.mark.parametrize(
    ("family", "has_masks", "rounding"),
    [
        (Wan, False, {"precision": "16bit"}),
        (ZImage, True, {"precision": "8bit"}),
        pytest.param(ZImage, False, {"int8_qk": True}, marks=needs_gpu),  # The interpreter takes a minute for it.
    ],
)
def test_kernels_that_overwrite_a_compiled_blocks_projections_change_no_result(compiler, family, has_masks, rounding):
    pytest.importorskip("triton")
    model, seen = family.model(head_dim=64, layers=1), []
    method = {"density": 0.5, "block_size": 64}
    method = {"masks": calibrated(family, model, **method)} if has_masks else method
    dense = family.call(model.to(DEVICE, torch.float16))
    attn = model.blocks[0].attn1 if family is Wan else model.layers[0].attention
    attn.to_v.register_forward_hook(lambda module, arguments, output: seen.append(output))
    with sinksparse.apply(model, **method, **rounding, backend="triton", dense_layers=[0] * (family is ZImage)) as run:
        expected, eager = family.call(model), run.report()
    model.compile_repeated_blocks(backend=compiler, fullgraph=True)
    with sinksparse.apply(model, **method, **rounding, backend="triton", dense_layers=[0] * (family is ZImage)) as run:
        assert error(family.call(model), expected) < 0.1 * error(expected, dense)
    assert run.report().error == pytest.approx(eager.error, rel=0.01)
    assert run.report().eight_bit_calls == ("16bit" not in rounding.values())
    torch.testing.assert_close(*seen)


def test_the_public_operators_compile(compiler):
    def attend(q, k, v, mask):
        return sinksparse.hybrid_attention(q, k, v, mask, exact_tokens=9) + 1, sinksparse.block_mass(q, k) + 1

    inputs = *torch.randn(3, 2, 2, 200, 16), random_mask(2, blocks=3)
    torch.testing.assert_close(torch.compile(attend, backend=compiler, fullgraph=True)(*inputs), attend(*inputs))


@needs_gpu
@pytest.mark.parametrize("family", [Wan, ZImage])
def test_inductor_runs_the_kernels(compiler, family):
    model = family.model(head_dim=64, layers=1)
    masks = calibrated(family, model, 0.5, block_size=64)
    dense = family.call(model.to(DEVICE, torch.float16))
    with sinksparse.apply(model, masks) as run:
        expected = family.call(model)
        model.compile_repeated_blocks(fullgraph=True)
        assert error(family.call(model), expected) < 0.2 * error(expected, dense)
    assert run.report().backend == "triton"
