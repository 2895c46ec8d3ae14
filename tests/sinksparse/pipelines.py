"""Wan's pipelines, with tiny random transformers round the embedded model's text encoder and VAE."""

import diffusers
import torch
from PIL import Image

import sinksparse_plugin as sinksparse
from tests.sinksparse.tiny import randomised

_SIZES = {
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "num_layers": 3,
    "text_dim": 64,
    "freq_dim": 8,
    "ffn_dim": 16,
}
_PICTURE = Image.effect_noise((80, 48), 60).convert("RGB")
KINDS = ("text", "two experts", "a timestep per token", "image", "video", "vace")


def wan(kind="text"):
    """A pipeline, and a function that gives its latents."""

    def transformer(model_class=diffusers.WanTransformer3DModel, **options):
        return randomised(model_class(**_SIZES, **options))

    small = diffusers.WanPipeline.from_pretrained(sinksparse.small_model_path("small-wan"), transformer=None)
    parts = {name: getattr(small, name) for name in ("tokenizer", "text_encoder", "vae", "scheduler")}
    inputs = {"height": 48, "width": 80, "num_frames": 9, "num_inference_steps": 4, "guidance_scale": 2.0}
    if kind == "two experts":
        pipe = diffusers.WanPipeline(
            **parts, transformer=transformer(), transformer_2=transformer(), boundary_ratio=0.8
        )
    elif kind == "image":
        pipe = diffusers.WanImageToVideoPipeline(**parts, transformer=transformer(in_channels=36))
        inputs["image"] = _PICTURE
    elif kind == "video":
        pipe = diffusers.WanVideoToVideoPipeline(**parts, transformer=transformer())
        del inputs["num_frames"]
        inputs |= {"video": [_PICTURE] * 9, "num_inference_steps": 8, "strength": 0.5}
    elif kind == "vace":
        model = transformer(diffusers.WanVACETransformer3DModel, vace_layers=[0, 2], vace_in_channels=48)
        pipe = diffusers.WanVACEPipeline(**parts, transformer=model)
        inputs["reference_images"] = [_PICTURE]
    else:
        pipe = diffusers.WanPipeline(**parts, transformer=transformer(), expand_timesteps=kind != "text")
    pipe.set_progress_bar_config(disable=True)

    def generate(prompt="a cat", **options):
        noise = torch.Generator().manual_seed(0)
        return pipe(prompt=prompt, generator=noise, output_type="latent", **(inputs | options)).frames

    return pipe, generate


def calibrated_masks(pipe, generate, *densities):
    with sinksparse.Calibration(pipe, block_size=16) as calibration:
        generate("a dog")
    return [calibration.masks(density) for density in densities]
