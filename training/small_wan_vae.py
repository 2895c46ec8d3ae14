"""Train small-wan's VAE on a GPU: `python -m training.small_wan_vae FOLDER`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample
from torch import Tensor

from training.clips import ClipMaker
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


@contextmanager
def _whole_clips(vae: AutoencoderKLWan) -> Iterator[None]:
    """Lets the encoder and the decoder take a clip at once. The stock route gives the same, in nine chunks."""

    def halve_frames(module: WanResample, args: tuple[Tensor], x: Tensor) -> Tensor:
        return torch.cat([x[:, :, :1], module.time_conv(x)], dim=2)

    def double_frames(module: WanResample, args: tuple[Tensor]) -> Tensor:
        pairs = module.time_conv(args[0][:, :, 1:]).chunk(2, dim=1)
        return torch.cat([args[0][:, :, :1], torch.stack(pairs, dim=3).flatten(2, 3)], dim=2)

    with ExitStack() as hooks:
        for module in vae.modules():
            if getattr(module, "mode", None) == "downsample3d":
                hooks.enter_context(module.register_forward_hook(halve_frames))
            elif getattr(module, "mode", None) == "upsample3d":
                hooks.enter_context(module.register_forward_pre_hook(double_frames))
        yield


def encode(vae: AutoencoderKLWan, clips: Tensor) -> Tensor:
    """The mean of the posterior."""
    with _whole_clips(vae):
        return vae.quant_conv(vae.encoder(clips))[:, : vae.config.z_dim]


def decode(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    with _whole_clips(vae):
        return vae.decoder(vae.post_quant_conv(latents))


def main(folder: Path, seconds: float = 50, clips: int = 384, batch_size: int = 6, device: str = "cuda") -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    vae, maker = _build().to(device), ClipMaker(device, seed=0)
    pixels = torch.stack([maker.draw()[0].half() for _ in range(clips)])
    # Every frame is kept: the VAE is causal, and goes wrong past the length that it was trained on.
    crops = pixels.unfold(3, _CROP, 1).unfold(4, _CROP, 1).permute(0, 3, 4, 1, 2, 5, 6)

    def batch_loss() -> Tensor:
        batch = crops[tuple(torch.randint(n, (batch_size,), device=device) for n in crops.shape[:3])].float()
        with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
            latents = encode(vae, batch.contiguous()).float()
            # A fixed noise, against a penalty on size, keeps the decoder tolerant of a small model's errors.
            decoded = decode(vae, latents + 0.1 * torch.randn_like(latents)).float()
        return F.smooth_l1_loss(decoded, batch, beta=0.1) + 2e-3 * latents.square().mean()

    train(vae, [batch_loss], seconds, peak_rate=4e-3)
    with torch.no_grad():
        latents = encode(vae, pixels[:24].float())
        error = F.mse_loss(decode(vae, latents), pixels[:24].float())
    print(f"Whole training clips are reconstructed at {10 * torch.log10(4 / error):.1f} dB.")
    # One scale for all channels: scaling each to unit variance would blow up those that carry little.
    mean = latents.mean(dim=(0, 2, 3, 4), keepdim=True)
    vae.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=[(latents - mean).std().item()] * 16)
    vae.half().save_pretrained(folder / "vae")


if __name__ == "__main__":
    typer.run(main)
