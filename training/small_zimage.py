"""Train small-zimage on a GPU: `python -m training.small_zimage FOLDER`, which ends up a stock `ZImagePipeline`."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, ZImagePipeline, ZImageTransformer2DModel
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3Model

from training.loop import train
from training.pictures import PHRASES, PictureMaker
from training.words import word_tokenizer

_TEXT_WIDTH, _LATENT_CHANNELS, _FLOW_SHIFT = 64, 4, 3.0
_CAPTION_LENGTHS = (32, 64)  # The transformer fills a caption up to a multiple of 32.


def _build_pipeline() -> ZImagePipeline:
    tokenizer = word_tokenizer(PHRASES)
    tokenizer.chat_template = "{{ messages[0].content }}"
    text_sizes = {"hidden_size": _TEXT_WIDTH, "intermediate_size": 128, "head_dim": 16, "vocab_size": len(tokenizer)}
    # The pipeline takes the output of the last layer but one.
    text_config = Qwen3Config(**text_sizes, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=4)
    # Stride 2, not Z-Image's 8, so that 4,096 tokens are a picture no larger than the photographs.
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[16, 32],
        latent_channels=_LATENT_CHANNELS,
        norm_num_groups=1,
        mid_block_add_attention=False,
    )
    transformer = ZImageTransformer2DModel(
        **{"in_channels": _LATENT_CHANNELS, "dim": 256, "n_heads": 4, "n_kv_heads": 4, "cap_feat_dim": _TEXT_WIDTH},
        **{"n_layers": 4, "n_refiner_layers": 1, "axes_dims": [16, 24, 24], "axes_lens": [576, 256, 256]},
    )
    scheduler = FlowMatchEulerDiscreteScheduler(shift=_FLOW_SHIFT)
    return ZImagePipeline(scheduler, vae, Qwen3Model(text_config), tokenizer, transformer)


def _train_vae(vae: AutoencoderKL, pixels: Tensor, seconds: float) -> Tensor:
    """It gives the pictures' latents, as the transformer sees them."""

    def encode(batch: Tensor) -> Tensor:
        return vae.encode(batch.float()).latent_dist.mean

    def batch_loss() -> Tensor:
        # Whole pictures, since group norms take their statistics from all that they are given.
        batch = pixels[torch.randint(len(pixels), (4,), device=pixels.device)].float()
        latents = encode(batch)
        # A fixed noise, against a penalty on size, keeps the decoder tolerant of a small model's errors.
        decoded = vae.decode(latents + 0.1 * torch.randn_like(latents)).sample
        return F.smooth_l1_loss(decoded, batch, beta=0.1) + 2e-3 * latents.square().mean()

    train(vae, [batch_loss], seconds, peak_rate=4e-3)
    with torch.no_grad():
        latents = torch.cat([encode(batch) for batch in pixels.split(64)])
    vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())
    return (latents - latents.mean()) / latents.std()


def main(folder: Path, seconds: float = 120, pictures: int = 3072, batch_size: int = 6, device: str = "cuda") -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    pipe, maker = _build_pipeline().to(device), PictureMaker(device, seed=0)
    pixels, captions = zip(*(maker.draw() for _ in range(pictures)), strict=True)
    latents = _train_vae(pipe.vae, torch.stack(pixels).half(), seconds / 8)
    text = pipe.tokenizer(list(captions), padding="max_length", max_length=_CAPTION_LENGTHS[-1], return_tensors="pt")
    text, transformer = text.to(device), pipe.transformer
    causal = torch.full((_CAPTION_LENGTHS[-1],) * 2, -1e9, device=device).triu(1)[None, None]

    def batch_loss(candidates: Tensor, length: int) -> Tensor:
        chosen = candidates[torch.randint(len(candidates), (batch_size,), device=device)]
        clean, is_word = latents[chosen, :, None], text.attention_mask[chosen, :length].flatten()[:, None] == 1
        level = torch.sigmoid(1.3 * torch.randn(batch_size, device=device))
        level = _FLOW_SHIFT * level / (1 + (_FLOW_SHIFT - 1) * level)
        noise = torch.randn_like(clean)

        def fill_up(module: nn.Module, args: tuple[Tensor], embedded: Tensor) -> Tensor:
            """As the transformer does itself, but in one shape for every batch."""
            return embedded.where(is_word, transformer.cap_pad_token)

        masks = {"full_attention": causal}  # A ready mask spares transformers a look at its values.
        states = pipe.text_encoder(
            text.input_ids[chosen], masks, use_cache=False, output_hidden_states=True
        ).hidden_states
        with (
            torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda", cache_enabled=False),
            transformer.cap_embedder.register_forward_hook(fill_up),
        ):
            noisy = clean.lerp(noise, level.view(-1, 1, 1, 1, 1))
            velocity = torch.stack(transformer(list(noisy), 1 - level, list(states[-2][:, :length])).sample)
        return F.mse_loss(velocity.float(), clean - noise)

    filled_lengths = (text.attention_mask.sum(1) + 31) // 32 * 32
    losses = [partial(batch_loss, (filled_lengths == n).nonzero()[:, 0], n) for n in _CAPTION_LENGTHS]
    train(nn.ModuleList([transformer, pipe.text_encoder]), losses, seconds * 7 / 8, peak_rate=2.5e-3)
    for model in (transformer, pipe.vae, pipe.text_encoder):
        model.half()
    pipe.save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
