import gc

import peft
import pytest
import torch

import sinksparse_plugin as sinksparse
from tests.sinksparse.tiny import Wan, ZImage, calibrated, hook_count
from tests.support import DEVICE, error

families = pytest.mark.parametrize("family", [Wan, ZImage])


@families
@pytest.mark.parametrize("settings", [{"preset": "paper", "group_size": 1}, {"preset": "default"}])
def test_a_full_mask_gives_the_stock_output(family, settings):
    model = family.model()
    stock = family.call(model)
    with sinksparse.apply(model, calibrated(family, model, 1.0, **settings)) as run:
        torch.testing.assert_close(family.call(model), stock)
    report = run.report()
    assert (report.sparse_calls, report.dense_calls, report.density) == (family.sparse_layers, 0, 1.0)


@families
def test_a_sparse_mask_changes_the_output_until_it_is_removed(family):
    model = family.model()
    stock, processors, masks = family.call(model), model.attn_processors, calibrated(family, model)
    run = sinksparse.apply(model, masks)
    assert 1e-4 < error(family.call(model), stock) < 0.5
    run.remove()
    run.remove()
    assert torch.equal(family.call(model), stock)
    assert (model.attn_processors, hook_count(model)) == (processors, 0)
    assert masks.density == pytest.approx(0.4, abs=0.01)
    assert run.report().backend == "torch"
    assert "the device is cpu" in str(run.report())
    if family is Wan:
        assert run.report().density == pytest.approx(masks.density)
    else:
        assert masks.density + 0.1 < run.report().density < 1  # The caption is exact.


@families
def test_set_attn_processor_switches_both_ways_and_the_hooks_go_with_the_processors(family):
    model = family.model()
    expected, stock, masks = family.call(model), model.attn_processors, calibrated(family, model)
    with sinksparse.apply(model, masks):
        sparse = family.call(model)
    model.set_attn_processor(sinksparse.load_processors(model, masks))
    assert torch.equal(family.call(model), sparse)
    model.set_attn_processor(stock)
    gc.collect()
    assert torch.equal(family.call(model), expected)
    assert hook_count(model) == 0


@families
@pytest.mark.parametrize("preset", ["paper", "default"])
def test_the_kernels_give_what_the_pytorch_path_does(family, preset):
    pytest.importorskip("triton")
    model = family.model(head_dim=64, layers=1)
    masks = calibrated(family, model, 0.5, preset, block_size=64)
    dense = family.call(model).to(DEVICE)
    model.to(DEVICE, torch.float16)
    outputs = {}
    for backend in ("torch", "triton"):
        with sinksparse.apply(model, masks, backend=backend) as run:
            outputs[backend] = family.call(model)
        assert run.report().backend == backend
    assert error(outputs["triton"], outputs["torch"]) < 0.2 * error(outputs["torch"], dense)


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_each_z_image_of_a_ragged_batch_is_as_if_made_alone(preset):
    model = ZImage.model()
    with sinksparse.apply(model, calibrated(ZImage, model, preset=preset)):
        alone = torch.cat([ZImage.call(model, samples=[n]) for n in range(2)])
        torch.testing.assert_close(ZImage.call(model), alone)


def test_the_z_image_pipeline_takes_processors_and_leaves_the_dict_intact():
    pipe = ZImage.pipeline()
    captions = [torch.randn(9, 8)]

    def generate():
        options = {"height": 24, "width": 32, "num_inference_steps": 3, "guidance_scale": 0.0, "output_type": "pt"}
        return pipe(prompt_embeds=captions, generator=torch.Generator().manual_seed(0), **options).images

    with sinksparse.Calibration(pipe, block_size=16) as calibration:
        dense = generate()
    stock, sparse = pipe.attn_processors, sinksparse.load_processors(pipe, calibration.masks())
    for _ in range(2):
        pipe.set_attn_processor(sparse)
        assert not torch.equal(generate(), dense)
        pipe.set_attn_processor(stock)
        assert torch.equal(generate(), dense)
        assert hook_count(pipe.transformer) == 0
    assert (sparse.report().sparse_calls, sparse.report().dense_calls) == (2 * 3 * ZImage.sparse_layers, 0)


def test_a_transposed_grid_runs_dense_with_one_warning_under_paper():
    masks = calibrated(Wan, model := Wan.model(), preset="paper")
    stock = Wan.call(model, 10, 7)
    with sinksparse.apply(model, masks) as run, pytest.warns(UserWarning, match="calibrate") as seen:
        outputs = [Wan.call(model, 10, 7) for _ in range(2)]
    assert torch.equal(outputs[1], stock)
    assert len(seen) == 1
    assert run.report().dense_reasons == {"the token grid is 3×10×7, and the masks are for 3×7×10": 4}


@families
def test_masks_of_another_model_are_refused_with_the_model_unchanged(family):
    masks, other = calibrated(family, family.model()), family.model()
    processors = other.attn_processors
    with pytest.raises(ValueError, match="other weights"):
        sinksparse.apply(other, masks)
    assert (other.attn_processors, hook_count(other)) == (processors, 0)
    with sinksparse.apply(other, masks, allow_other_weights=True) as run:
        family.call(other)
    assert run.report().sparse_calls == family.sparse_layers
    with pytest.raises(ValueError, match="with layers"):
        sinksparse.apply(family.model(layers=3), masks, allow_other_weights=True)


@pytest.mark.parametrize("change", ["lora", "fused", "bfloat16"])
def test_a_lora_fused_projections_or_another_dtype_is_the_same_model(change):
    model = Wan.model()
    masks = calibrated(Wan, model, 1.0)
    if change == "lora":
        model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v", "to_out.0"], init_lora_weights=False))
    elif change == "fused":
        model.fuse_qkv_projections()
    else:
        model.bfloat16()
    stock = Wan.call(model)
    with sinksparse.apply(model, masks) as run:
        assert error(Wan.call(model), stock) < 4 * torch.finfo(stock.dtype).eps
    assert run.report().sparse_calls == 2


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_through_a_full_mask_are_the_stock_ones(checkpointing):
    model = Wan.model().requires_grad_()
    weight = model.blocks[0].attn1.to_k.weight
    expected = torch.autograd.grad(Wan.call(model).square().sum(), weight)
    if checkpointing:
        model.enable_gradient_checkpointing()
    with sinksparse.apply(model, calibrated(Wan, model, 1.0)):
        assert error(torch.autograd.grad(Wan.call(model).square().sum(), weight)[0], expected[0]) < 1e-4


def test_nested_runs_may_end_in_any_order_and_an_exception_ends_one():
    model = Wan.model()
    processors, masks = model.attn_processors, calibrated(Wan, model)
    outer, inner = sinksparse.apply(model, masks), sinksparse.apply(model, masks)
    outer.remove()
    Wan.call(model)
    with pytest.raises(KeyError), inner:
        raise KeyError
    assert (outer.report().sparse_calls, inner.report().sparse_calls) == (0, 2)
    assert (model.attn_processors, hook_count(model)) == (processors, 0)


def test_another_architecture_is_refused_by_name():
    with pytest.raises(ValueError, match="Linear is not supported"):
        sinksparse.Calibration(torch.nn.Linear(2, 2))
