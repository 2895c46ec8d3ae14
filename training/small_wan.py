"""Train small-wan's transformer and text encoder on a GPU: `python -m training.small_wan FOLDER`.

FOLDER must hold the VAE from `training.small_wan_vae`. It ends up a stock `WanPipeline` folder.
"""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from torch import Tensor, nn
from transformers import UMT5Config, UMT5EncoderModel

from training.clips import PHRASES, ClipMaker
from training.loop import train
from training.small_wan_vae import encode
from training.words import word_tokenizer

_TEXT_WIDTH = 64
_PIPELINE_TEXT_LENGTH = 512  # The pipeline pads captions with zeros to this length, and they are attended to.
_FLOW_SHIFT = 3.0


def _build_pipeline(vae: AutoencoderKLWan) -> WanPipeline:
    tokenizer = word_tokenizer(PHRASES)
    text_config = UMT5Config(
        vocab_size=len(tokenizer), d_model=_TEXT_WIDTH, d_kv=16, d_ff=128, num_layers=1, num_heads=4, dropout_rate=0.0
    )
    transformer = WanTransformer3DModel(
        num_attention_heads=4, attention_head_dim=64, text_dim=_TEXT_WIDTH, freq_dim=64, ffn_dim=704, num_layers=6
    )
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=_FLOW_SHIFT)
    return WanPipeline(tokenizer, UMT5EncoderModel(text_config), vae, scheduler, transformer)


@torch.no_grad()
def _encode_clips(vae: AutoencoderKLWan, count: int, device: str) -> tuple[Tensor, list[str]]:
    maker, latents, captions = ClipMaker(device, seed=1), [], []
    mean = torch.tensor(vae.config.latents_mean, device=device).view(-1, 1, 1, 1)
    for start in range(0, count, 32):
        clips, texts = zip(*(maker.draw() for _ in range(min(32, count - start))), strict=True)
        with torch.autocast("cuda", torch.float16, enabled=device == "cuda"):
            latents.append((encode(vae, torch.stack(clips)) - mean) / vae.config.latents_std[0])
        captions += texts
    return torch.cat(latents), captions


def main(folder: Path, seconds: float = 150, clips: int = 2048, batch_frames: int = 54, device: str = "cuda") -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    pipe = _build_pipeline(AutoencoderKLWan.from_pretrained(folder / "vae")).to(device)
    latents, captions = _encode_clips(pipe.vae, clips, device)
    # The last caption is empty. It stands in for a tenth of the others, so that guidance works.
    text = pipe.tokenizer([*captions, ""], padding=True, return_tensors="pt").to(device)

    def batch_loss(frames: int) -> Tensor:
        chosen = torch.randint(clips, (max(batch_frames // frames, 1),), device=device)
        clean = latents[chosen, :, :frames]
        caption = torch.where(torch.rand(len(chosen), device=device) < 0.1, clips, chosen)
        level = torch.sigmoid(1.3 * torch.randn(len(chosen), device=device))
        level = _FLOW_SHIFT * level / (1 + (_FLOW_SHIFT - 1) * level)
        noise = torch.randn_like(clean)
        with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
            is_word = text.attention_mask[caption]
            padding = (1.0 - is_word[:, None, None]) * -1e9  # A ready mask spares transformers a look at its values.
            words = pipe.text_encoder(text.input_ids[caption], padding).last_hidden_state * is_word[..., None]
            words = F.pad(words, (0, 0, 0, _PIPELINE_TEXT_LENGTH - words.shape[1]))
            velocity = pipe.transformer(clean.lerp(noise, level.view(-1, 1, 1, 1, 1)), level * 1000, words).sample
        return F.mse_loss(velocity.float(), noise - clean)

    pipe.transformer.rope.float()
    # The VAE is causal, so a prefix of a clip is a clip. Short ones teach more per second.
    batch_losses = [partial(batch_loss, frames) for frames in (2, 9, 4, 9)]
    train(nn.ModuleList([pipe.transformer, pipe.text_encoder]), batch_losses, seconds, peak_rate=2.5e-3)
    pipe.transformer.half()
    pipe.vae.half()
    pipe.vae.register_to_config(_name_or_path="")
    pipe.save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
