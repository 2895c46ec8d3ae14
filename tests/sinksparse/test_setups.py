"""The pipelines, caches, offloading and adapters that users put round the transformer."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import peft
import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from diffusers import FirstBlockCacheConfig, PyramidAttentionBroadcastConfig

import sinksparse_plugin as sinksparse
from tests.sinksparse.pipelines import KINDS, calibrated_masks, wan
from tests.sinksparse.tiny import Wan, ZImage, calibrated, hook_count
from tests.support import error

ALL_SELECTED = {"density": 1 - 1e-9, "block_size": 8}  # The sparse path, with every block kept.
with_and_without_masks = pytest.mark.parametrize("has_masks", [True, False])
CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_every_self_attention_call_of_a_wan_pipeline_is_sparse_and_a_full_mask_is_stock(kind):
    pipe, generate = wan(kind)
    stock, errors = generate(), []
    for masks in calibrated_masks(pipe, generate, 1.0, 0.3):
        with sinksparse.apply(pipe, masks) as run:
            errors.append(error(generate(), stock))
        assert (run.report().sparse_calls, run.report().dense_calls) == (8 * (5 if kind == "vace" else 3), 0)
    assert errors[0] < 1e-5 < errors[1]
    assert len(masks.header.sets) == 1 + (kind == "two experts")
    assert torch.equal(generate(), stock)


def test_one_experts_masks_are_refused_for_the_other():
    pipe, generate = wan("two experts")
    (masks,) = calibrated_masks(pipe, generate, 0.3)
    pipe.transformer, pipe.transformer_2 = pipe.transformer_2, pipe.transformer
    with pytest.raises(ValueError, match="other weights"):
        sinksparse.apply(pipe, masks)


@pytest.mark.parametrize(("kind", "guidance"), [("text", 1.0), ("text", 2.0), ("two experts", 2.0), ("video", 2.0)])
def test_the_steps_that_are_asked_for_are_dense_even_after_an_interrupted_run(kind, guidance):
    pipe, generate = wan(kind)
    (masks,), counts = calibrated_masks(pipe, generate, 0.3), []

    def count(pipe, step, timestep, tensors):
        counts.append(run.report().sparse_calls)
        return tensors

    with sinksparse.apply(pipe, masks, dense_first_steps=1, dense_last_steps=2) as run:
        with pytest.raises(ZeroDivisionError):
            generate(callback_on_step_end=lambda *_: 1 / 0)
        generate(guidance_scale=guidance, callback_on_step_end=count)
    assert counts == [0] + [3 * guidance] * 3
    assert run.report().dense_reasons.keys() == {"the step was asked to be dense"}


def test_a_pipeline_that_shares_the_transformer_and_has_its_own_schedule_runs_dense():
    pipe, generate = wan()
    (masks,) = calibrated_masks(pipe, generate, 0.3)
    with sinksparse.apply(type(pipe).from_pipe(pipe), masks, dense_first_steps=1) as run:
        generate()
    assert run.report().dense_reasons == {"dense steps were asked for, and the pipeline's schedule lacks this one": 24}


def test_z_images_steps_can_be_dense_too():
    pipe = ZImage.pipeline()
    options = {"height": 32, "width": 32, "num_inference_steps": 4, "guidance_scale": 0.0, "output_type": "latent"}
    with sinksparse.Calibration(pipe, block_size=16) as calibration:
        pipe("a dog", **options)
    with sinksparse.apply(pipe, calibration.masks(), dense_first_steps=3) as run:
        pipe("a cat", **options)
    assert (run.report().dense_calls, run.report().sparse_calls) == (9, 3)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_layers_that_are_asked_for_are_dense(compiles):
    model = Wan.model(layers=3)
    stock, masks = Wan.call(model), calibrated(Wan, model)
    if compiles:
        torch.compiler.reset()
        model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    with sinksparse.apply(model, masks, dense_layers=[0, -1]) as run:
        assert error(Wan.call(model), stock) > 1e-4
    assert (run.report().sparse_calls, run.report().dense_reasons) == (1, {"the layer was asked to be dense": 2})
    with sinksparse.apply(model, masks, dense_layers=range(3)):
        torch.testing.assert_close(Wan.call(model), stock)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dense_layers": [2]}, "layers 0 to 1"),
        ({"dense_first_steps": 1}, "pipeline"),
        ({"dense_last_steps": -1}, "dense_last"),
    ],
)
def test_dense_steps_and_layers_that_cannot_be_are_refused(options, message):
    model = Wan.model()
    with pytest.raises(ValueError, match=message):
        sinksparse.apply(model, calibrated(Wan, model), **options)
    assert hook_count(model) == 0


@pytest.mark.parametrize("cache", ["first block", "broadcast"])
@with_and_without_masks
def test_a_step_cache_skips_what_it_would_skip_in_stock(cache, has_masks):
    pipe, generate = wan()
    (masks,) = calibrated_masks(pipe, generate, 1.0)
    broadcast = {"spatial_attention_block_skip_range": 2, "spatial_attention_timestep_skip_range": (0, 1001)}
    pipe.transformer.enable_cache(
        FirstBlockCacheConfig(threshold=10)
        if cache == "first block"
        else PyramidAttentionBroadcastConfig(**broadcast, current_timestep_callback=lambda: pipe.current_timestep)
    )
    stock = generate()
    with sinksparse.apply(pipe, **{"masks": masks} if has_masks else ALL_SELECTED) as run:
        assert error(generate(), stock) < 1e-5
    assert 0 < run.report().sparse_calls < 24
    assert run.report().dense_calls == 0


def rearrange(model, how, folder):
    if how == "sequential offload":
        cpu_offload(model, CPU)
    elif how == "device map":
        names = [name for name, _ in (*model.named_children(), *model.named_parameters(recurse=False))]
        places = {name: "cpu" for name in names if name != "blocks"} | {"blocks.0": "cpu", "blocks.1": "disk"}
        dispatch_model(model, places, main_device="cpu", offload_dir=folder)
    elif how == "8-bit storage":
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    elif how == "lora":
        model.add_adapter(peft.LoraConfig(init_lora_weights=False, target_modules=["to_q", "to_v", "to_out.0"]))
    else:
        model.enable_group_offload(CPU, offload_type=how, num_blocks_per_group=1, offload_to_disk_path=str(folder))


@pytest.mark.parametrize("is_before", [True, False])
@pytest.mark.parametrize(
    "how", ["sequential offload", "device map", "block_level", "leaf_level", "8-bit storage", "lora"]
)
@with_and_without_masks
def test_offloading_casting_and_a_lora_keep_their_effect_before_or_after_apply(tmp_path, how, is_before, has_masks):
    model = Wan.model()
    masks, inputs = (
        calibrated(Wan, model, 1.0),
        (torch.randn(1, 4, 3, 14, 20), torch.tensor([600.0]), torch.randn(1, 5, 8)),
    )
    if is_before:
        rearrange(model, how, tmp_path)
    with sinksparse.apply(model, **{"masks": masks} if has_masks else ALL_SELECTED) as run, torch.no_grad():
        if not is_before:
            rearrange(model, how, tmp_path)
        found = model(*inputs).sample
    with torch.no_grad():
        assert error(found, model(*inputs).sample) < 1e-5
    assert run.report().sparse_calls == 2


def test_200_rounds_leave_nothing_behind_and_disturb_no_other_model():
    model, other = Wan.model(layers=1), Wan.model(layers=1)
    masks, stock, processors = calibrated(Wan, model), Wan.call(model), []
    with sinksparse.apply(other, calibrated(Wan, other)) as others_run:
        others = Wan.call(other)
        for _ in range(200):
            with sinksparse.apply(model, masks):
                Wan.call(model)
                processors.append(weakref.ref(model.blocks[0].attn1.processor))
        assert torch.equal(Wan.call(other), others)
    gc.collect()
    assert not any(processor() for processor in processors)
    assert (hook_count(model), others_run.report().sparse_calls) == (0, 2)
    assert torch.equal(Wan.call(model), stock)


def test_a_pipeline_that_is_dropped_while_sparse_is_freed():
    pipe, generate = wan()
    sinksparse.apply(pipe, *calibrated_masks(pipe, generate, 0.3), dense_first_steps=1)
    alive = weakref.ref(pipe.transformer)
    del pipe, generate
    gc.collect()
    assert alive() is None


@with_and_without_masks
def test_an_expert_that_is_dropped_while_sparse_is_freed(has_masks):
    pipe, generate = wan("two experts")
    options = {"masks": calibrated_masks(pipe, generate, 0.3)[0]} if has_masks else {"density": 0.3, "block_size": 8}
    with sinksparse.apply(pipe, **options):
        generate(num_inference_steps=5)
        alive, pipe.transformer = weakref.ref(pipe.transformer), None
        gc.collect()
        assert alive() is None
    assert hook_count(pipe.transformer_2) == 0


def test_a_bare_second_expert_finds_its_own_masks():
    pipe, generate = wan("two experts")
    (masks,) = calibrated_masks(pipe, generate, 0.3)
    with sinksparse.apply(pipe, masks):
        expected = generate()
    with sinksparse.apply(pipe.transformer, masks) as first, sinksparse.apply(pipe.transformer_2, masks) as second:
        assert torch.equal(generate(), expected)
    assert first.report().sparse_calls + second.report().sparse_calls == 24


@pytest.mark.parametrize("compiles", [False, True])
def test_threads_that_share_a_transformer_each_have_their_own_grids_masks(compiles):
    model, grids, together = Wan.model(), [(7, 10), (10, 7), (5, 14)], Barrier(3, timeout=60)

    def wait_for_the_others(*call):
        together.wait()

    with sinksparse.Calibration(model, block_size=16) as calibration:
        Wan.call(model, *grids[0]), Wan.call(model, *grids[1])
    if compiles:
        torch.compiler.reset()
        model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    with sinksparse.apply(model, calibration.masks(0.3)):
        alone = [Wan.call(model, *grid) for grid in grids]
        model.patch_embedding.register_forward_pre_hook(wait_for_the_others)
        with ThreadPoolExecutor(3) as threads:
            torch.testing.assert_close(list(threads.map(lambda grid: Wan.call(model, *grid), grids)), alone)


def test_checkpointed_blocks_run_again_in_the_phase_of_their_own_call():
    model, gradients = Wan.model(), []
    with sinksparse.Calibration(model, block_size=16) as calibration:
        Wan.call(model, timestep=950), Wan.call(model, timestep=100)
    with sinksparse.apply(model.requires_grad_(), calibration.masks(0.3)):
        for _ in range(2):
            loss = Wan.call(model, timestep=950).square().sum() + Wan.call(model, timestep=100).square().sum()
            with torch.no_grad():
                Wan.call(model, timestep=100)
            gradients += torch.autograd.grad(loss, model.blocks[0].attn1.to_q.weight)
            model.enable_gradient_checkpointing()
    assert torch.equal(*gradients)


def test_calibrations_that_end_out_of_order_leave_the_compiler_on():
    first, second = ExitStack(), ExitStack()
    for stack in (first, second):
        stack.enter_context(sinksparse.Calibration(Wan.model()))
    first.close(), second.close()
    assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(())) == 1


def test_processors_that_were_removed_and_set_on_the_transformer_alone_say_so():
    pipe, generate = wan()
    stock, sparse = pipe.attn_processors, sinksparse.load_processors(pipe, *calibrated_masks(pipe, generate, 0.3))
    pipe.set_attn_processor(sparse), pipe.set_attn_processor(stock)
    pipe.transformer.set_attn_processor(dict(sparse))
    with pytest.warns(UserWarning, match="Set them on the pipeline"):
        generate()


def test_a_pickle_and_a_copy_go_on_as_the_original_does():
    (pipe, generate), model = wan(), Wan.model()
    with sinksparse.apply(model, calibrated(Wan, model)):
        assert torch.equal(Wan.call(pickle.loads(pickle.dumps(model))), Wan.call(model))

    def latents(own):
        size = {"height": 48, "width": 80, "num_frames": 9, "num_inference_steps": 7, "output_type": "latent"}
        return own("a cat", generator=torch.Generator().manual_seed(0), **size).frames

    with sinksparse.apply(pipe, density=0.3, block_size=8):
        assert torch.equal(latents(pickle.loads(pickle.dumps(pipe))), latents(pipe))
    with sinksparse.apply(pipe, *calibrated_masks(pipe, generate, 0.3), dense_first_steps=1):
        assert torch.equal(latents(copy.deepcopy(pipe)), latents(pipe))
