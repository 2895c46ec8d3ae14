"""Train small-wan's VAE on a GPU: `python -m training.small_wan_vae FOLDER`."""

from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from diffusers import AutoencoderKLWan
from torch import Tensor

from training.clips import HEIGHT, WIDTH, ClipMaker
from training.loop import train

_CROP = 64


def _build() -> AutoencoderKLWan:
    """Stride 4 in space, not Wan's 8, so that 5,040 tokens are a clip that a CPU decodes in seconds."""
    return AutoencoderKLWan(
        base_dim=12,
        decoder_base_dim=16,
        dim_mult=[1, 2, 3],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        scale_factor_spatial=4,
    )


def main(folder: Path, seconds: float = 60, batch_size: int = 24, device: str = "cuda") -> None:
    torch.manual_seed(0)
    vae, clips = _build().to(device), ClipMaker(device, seed=0)

    def random_crop() -> Tensor:
        top, left = clips.random.randint(0, HEIGHT - _CROP), clips.random.randint(0, WIDTH - _CROP)
        return clips.draw(frames=9)[0][:, :, top : top + _CROP, left : left + _CROP]

    def loss_of_batch() -> Tensor:
        batch = torch.stack([random_crop() for _ in range(batch_size)])
        posterior = vae.encode(batch).latent_dist
        # A fixed noise, against a penalty on size, keeps the decoder tolerant of a small model's errors.
        decoded = vae.decode(posterior.mean + 0.1 * torch.randn_like(posterior.mean)).sample
        return F.smooth_l1_loss(decoded, batch, beta=0.1) + 2e-3 * posterior.mean.square().mean()

    train(vae, loss_of_batch, seconds, peak_rate=4e-3)
    with torch.no_grad():
        latents = torch.cat([vae.encode(clips.draw(frames=17)[0][None]).latent_dist.mean for _ in range(24)])
    # One scale for all channels: scaling each to unit variance would blow up those that carry little.
    mean = latents.mean(dim=(0, 2, 3, 4), keepdim=True)
    vae.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=[(latents - mean).std().item()] * 16)
    vae.half().save_pretrained(folder / "vae")


if __name__ == "__main__":
    typer.run(main)
