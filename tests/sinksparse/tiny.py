"""Real diffusers classes with few, random weights."""

import torch
from diffusers import (
    AutoencoderKL,
    FlowMatchEulerDiscreteScheduler,
    WanTransformer3DModel,
    ZImagePipeline,
    ZImageTransformer2DModel,
)
from transformers import AutoTokenizer, Qwen3Config, Qwen3Model

import sinksparse_plugin as sinksparse


def randomised(model):
    """Fresh norms are all ones and some tokens are uninitialised, which would hide mistakes."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "pad_token" in name:
                parameter.normal_(1, 0.3)
    return model.eval().requires_grad_(False)


class Wan:
    sparse_layers = 2

    @staticmethod
    def model(head_dim=16, layers=2):
        sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
        heads = {"num_attention_heads": 2, "attention_head_dim": head_dim}
        return randomised(WanTransformer3DModel(**sizes, **heads, num_layers=layers))

    @staticmethod
    def call(model, rows=7, columns=10, seed=0, timestep=600):
        noise = torch.Generator().manual_seed(seed)
        latents = torch.randn(2, 4, 3, 2 * rows, 2 * columns, generator=noise)
        text = torch.randn(2, 5, 8, generator=noise)
        like = model.proj_out.weight
        timesteps = torch.full((2,), float(timestep), device=like.device)
        return model(latents.to(like), timesteps, text.to(like), return_dict=False)[0]


class ZImage:
    sparse_layers = 3

    @staticmethod
    def model(head_dim=16, layers=2):
        sizes = {"in_channels": 4, "dim": 2 * head_dim, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 8}
        axes = {"axes_dims": [head_dim // 2, head_dim // 4, head_dim // 4], "axes_lens": [256, 32, 32]}
        return randomised(ZImageTransformer2DModel(**sizes, **axes, n_layers=layers, n_refiner_layers=1))

    @staticmethod
    def call(model, rows=13, columns=15, seed=0, samples=(0, 1)):
        """The captions' lengths differ even when filled up to 32, so the batch has padding."""
        noise, like = torch.Generator().manual_seed(seed), model.x_pad_token
        images = [torch.randn(4, 1, 2 * rows, 2 * columns, generator=noise).to(like) for _ in range(2)]
        captions = [torch.randn(length, 8, generator=noise).to(like) for length in (5, 70)]
        time = torch.full((len(samples),), 0.4, device=like.device)
        return torch.stack(model([images[n] for n in samples], time, [captions[n] for n in samples]).sample)

    @classmethod
    def pipeline(cls):
        vae = AutoencoderKL(block_out_channels=[8], norm_num_groups=4, shift_factor=0.0)
        tokenizer = AutoTokenizer.from_pretrained(sinksparse.small_model_path("small-wan") / "tokenizer")
        tokenizer.chat_template = "{{ messages[0].content }}"
        sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "vocab_size": len(tokenizer)}
        text = Qwen3Model(Qwen3Config(**sizes, num_hidden_layers=2, num_attention_heads=1, num_key_value_heads=1))
        return ZImagePipeline(FlowMatchEulerDiscreteScheduler(), vae, text, tokenizer, cls.model())


def calibrated(family, model, density=0.4, preset="default", block_size=16, **settings):
    with sinksparse.Calibration(model, preset, block_size=block_size, **settings) as calibration:
        family.call(model, seed=1)
    return calibration.masks(density=density)


def hook_count(model):
    return sum(len(module._forward_pre_hooks) + len(module._forward_hooks) for module in model.modules())
