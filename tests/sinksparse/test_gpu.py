"""The set-ups that only a GPU has: weights that move between it and the host, and the largest size."""

import pytest
import torch
from accelerate import dispatch_model
from diffusers import WanPipeline

import sinksparse_plugin as sinksparse
from sinksparse_plugin.attention.layer import attend_projections
from sinksparse_plugin.attention.projections import Projections
from sinksparse_plugin.calibration.error import block_error, sample_queries
from sinksparse_plugin.cli.timing.masks import unequal_masks
from sinksparse_plugin.integrations.diffusers.fp8_linear import quantise_linears
from sinksparse_plugin.settings import Settings
from sparseattn_core.block_sparse.attention import attend
from sparseattn_core.block_sparse.block_mask import BlockMask
from tests.support import DEVICE, error, needs_gpu, needs_large_gpu

pytestmark = needs_gpu
PROMPTS = ["a cat", "a rocket", "a retina", "an astronaut"]


def small_wan(dtype=torch.bfloat16):
    pipe = WanPipeline.from_pretrained(sinksparse.small_model_path("small-wan"), dtype=dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def latents(pipe, prompt="a cat"):
    size = {"height": 160, "width": 224, "num_frames": 13, "num_inference_steps": 5, "guidance_scale": 1.0}
    return pipe(prompt, generator=torch.Generator().manual_seed(0), output_type="latent", **size).frames


@pytest.fixture(scope="module")
def resident():
    """Masks, and the dense and the sparse result of a pipeline that is wholly on the GPU."""
    pipe = small_wan().to(DEVICE)
    with sinksparse.Calibration(pipe) as calibration:
        latents(pipe, "a rocket")
    masks, dense = calibration.masks(0.2), latents(pipe)
    with sinksparse.apply(pipe, masks):
        return masks, dense, latents(pipe)


def place(pipe, how):
    if how == "model":
        pipe.enable_model_cpu_offload()
    elif how == "sequential":
        pipe.enable_sequential_cpu_offload()
    elif how == "to":
        pipe.to(DEVICE)
    else:
        model = pipe.transformer
        pipe.text_encoder.to(DEVICE), pipe.vae.to(DEVICE)
        if how == "device map":
            names = [name for name, _ in (*model.named_children(), *model.named_parameters(recurse=False))]
            blocks = {f"blocks.{n}": "cpu" if n % 2 else 0 for n in range(len(model.blocks))}
            dispatch_model(model, {name: 0 for name in names if name != "blocks"} | blocks)
        else:
            kind, _, stream = how.partition(", ")
            model.enable_group_offload(DEVICE, offload_type=kind, num_blocks_per_group=1, use_stream=bool(stream))


@pytest.mark.parametrize("is_before", [True, False])
@pytest.mark.parametrize(
    "how", ["to", "model", "sequential", "device map", "block_level", "block_level, stream", "leaf_level, stream"]
)
def test_masks_follow_the_activations(resident, how, is_before):
    (masks, dense, expected), pipe = resident, small_wan()
    if is_before:
        place(pipe, how)
    with sinksparse.apply(pipe, masks) as run:
        if not is_before:
            place(pipe, how)
        found = [latents(pipe) for _ in range(2)][-1]  # A stream's prefetching starts with the second call.
    assert error(found, expected) < error(dense, expected) / 3
    assert (run.report().backend, run.report().sparse_calls, run.report().dense_calls) == ("triton", 60, 0)


def test_a_pipeline_goes_from_the_gpu_to_the_host_and_back_in_float16(resident):
    (masks, dense, expected), pipe = resident, small_wan()
    with sinksparse.apply(pipe, masks) as run:
        for device, dtype in ((DEVICE, torch.bfloat16), ("cpu", torch.float32), (DEVICE, torch.float16)):
            assert error(latents(pipe.to(device, dtype)).to(DEVICE), expected) < error(dense, expected) / 2
    assert (run.report().backend, run.report().backend_reasons) == ("torch+triton", ["the device is cpu"])


@pytest.mark.parametrize("how", ["compiled", "model"])
def test_with_no_masks_the_first_generation_is_sparse(how):
    pipe = small_wan()
    place(pipe, "to" if how == "compiled" else how)
    dense = latents(pipe)
    if how == "compiled":
        pipe.transformer.compile_repeated_blocks(fullgraph=True)
    with sinksparse.apply(pipe, density=0.5, block_size=64) as run:
        assert 0 < error(latents(pipe), dense) < 0.1
    assert (run.report().backend, run.report().sparse_calls, run.report().dense_calls) == ("triton", 30, 0)


def test_fp8_linear_layers_compile_with_ours_and_with_a_lora():
    pytest.importorskip("torchao")
    peft, pipe = pytest.importorskip("peft"), small_wan().to(DEVICE)
    plain = latents(pipe)
    pipe.transformer.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    dense = latents(pipe)
    quantise_linears(pipe.transformer)
    assert type(pipe.transformer.blocks[0].attn1.to_q.base_layer.weight).__name__ == "Float8Tensor"
    pipe.transformer.compile_repeated_blocks(fullgraph=True)
    with sinksparse.apply(pipe, density=0.5, precision="8bit") as run:
        assert error(latents(pipe), dense) < min(0.2, error(plain, dense) / 2)
    assert run.report().eight_bit_calls == 30


@needs_large_gpu
@pytest.mark.parametrize(
    ("dtype", "overrides"),
    [(torch.bfloat16, {"precision": "16bit"}), (torch.float16, {"block_size": 64, "int8_qk": True})],
)
def test_no_index_overflows_in_wan_14b_at_720p_and_batch_2(dtype, overrides):
    """As views of one fused projection, the last tokens are over 2³¹ elements from the first."""
    grid, settings, tokens = (21, 45, 80), Settings.from_preset(**overrides), 75_600
    q, k, v = torch.randn(2, tokens, 3, 40, 128, device=DEVICE, dtype=dtype).unbind(2)
    angles, weight = 7 * torch.rand(1, tokens, 64, device=DEVICE), torch.full([5120], 1.5).to(q)
    given, size = Projections(q, k, v, angles.cos(), angles.sin(), weight, weight, 1e-6), settings.block_size
    order, mask = settings.token_order(grid, v), BlockMask(unequal_masks(2, 40, -(-tokens // size), 0.3, DEVICE))
    heads, ready = [0, 39], given.prepared(order)
    sampled = [x[:, heads].float() for x in ready]

    expected = attend(*sampled, BlockMask(mask.bits[:, heads]), settings, 0, None, "torch", order)
    found = attend_projections(given, order, mask, settings, 0, None, "triton")[:, :, heads]
    assert (found - expected).norm(dim=-1).div(expected.norm(dim=-1)).max() < 0.2  # In every row.
    assert error(found, expected) < 0.02

    views = [x.transpose(1, 2) for x in (q, k, v)]
    expected = attend(*(x[:, heads].float() for x in views), BlockMask(mask.bits[:, heads]), settings, 0, None, "torch")
    assert error(attend(*views, mask, settings, 0, None, "triton")[:, :, heads], expected) < 0.02

    mass = sinksparse.block_mass(*ready[:2], size, backend="triton")[:, heads]
    assert error(mass, sinksparse.block_mass(*sampled[:2], size)) < 1e-3

    samples, shares = sample_queries(tokens, size, 0, DEVICE)
    outlet = torch.eye(128, device=DEVICE).expand(2, 40, -1, -1)
    scores = [
        block_error(own[0][:, :, samples], *own[1:], shares.expand(2, -1), outlet[:, : own[0].shape[1]], settings)
        for own in (ready, sampled)
    ]
    assert error(scores[0][:, heads], scores[1]) < 0.02
