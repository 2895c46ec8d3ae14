"""Tiny models of the families that have no adapter, from diffusers' own classes, each with the inputs of one call."""

import diffusers
import torch

from tests.sinksparse.tiny import randomised

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_WAN = {"text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "out_channels": 4, "num_layers": 2}
_TIME, _TEXT = torch.tensor([0.6, 0.6]), 9


def _text_mask(length=_TEXT):
    return torch.arange(length) < torch.tensor([[length], [length - 4]])


def _positions(length, axes):
    return torch.randint(12, (length, axes)).float()


def flux(text_len=_TEXT):
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.FluxTransformer2DModel(**_HEADS, **sizes, num_layers=1, num_single_layers=1)
    inputs = torch.randn(2, 130, 4), torch.randn(2, text_len, 8), torch.randn(2, 8), _TIME
    return model, (*inputs, _positions(130, 3), torch.zeros(text_len, 3)), {}


def flux_2():
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "axes_dims_rope": (4, 4, 4, 4), "guidance_embeds": False}
    model = diffusers.Flux2Transformer2DModel(**_HEADS, **sizes, num_layers=1, num_single_layers=1)
    return (
        model,
        (torch.randn(2, 130, 4), torch.randn(2, _TEXT, 8), _TIME, _positions(130, 4), _positions(_TEXT, 4)),
        {},
    )


def qwen_image():
    sizes = {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 8, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.QwenImageTransformer2DModel(**_HEADS, **sizes, num_layers=2)
    return model, (torch.randn(2, 130, 4), torch.randn(2, _TEXT, 8), _text_mask(), _TIME, [[(1, 10, 13)]] * 2), {}


def krea_2():
    text = {"text_hidden_dim": 8, "num_text_layers": 2, "text_intermediate_size": 8}
    text |= {"text_num_attention_heads": 1, "text_num_key_value_heads": 1}
    sizes = {"in_channels": 4, "num_key_value_heads": 1, "intermediate_size": 16, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.Krea2Transformer2DModel(**_HEADS, **text, **sizes, num_layers=2)
    return model, (torch.randn(2, 130, 4), torch.randn(2, _TEXT, 2, 8), _TIME, _positions(139, 3), _text_mask()), {}


def minimax_h3():
    sizes = {"hidden_size": 24, "ffn_dim": 16, "in_channels": 1, "audio_in_channels": 4, "text_dim": 8}
    sizes |= {"time_embed_hidden_dim": 8, "time_embed_dim": 8, "rope_freq_dim": 2, "num_refiner_layers": 1}
    model = diffusers.MiniMaxH3Transformer3DModel(**_HEADS, **sizes, num_layers=2)
    tags, (text, audio, video) = torch.tensor([1] * _TEXT + [2] * 7 + [0] * 130), torch.arange(146).split([9, 7, 130])
    inputs = torch.randn(2, 130, 4), torch.randn(2, 7, 4), torch.randn(2, _TEXT, 8), _TIME[:1], 0 * tags, tags
    return model, (*inputs, _positions(146, 3), video, audio, text), {}


def ltx_2():
    sizes = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 8}
    audio = {"audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 2}
    audio |= {"audio_attention_head_dim": 8, "audio_cross_attention_dim": 16}
    model = diffusers.LTX2VideoTransformer3DModel(**_HEADS, **sizes, **audio, num_layers=2)
    text, grid = torch.randn(2, _TEXT, 8), {"num_frames": 2, "height": 5, "width": 13, "audio_num_frames": 7}
    inputs = torch.randn(2, 130, 4), torch.randn(2, 7, 4), text, text, 1000 * _TIME
    return model, inputs, grid | {"encoder_attention_mask": _text_mask().float()}


def hunyuan_video_1_5(in_channels=4, text_len=_TEXT):
    sizes = {
        "in_channels": in_channels,
        "out_channels": 4,
        "text_embed_dim": 8,
        "text_embed_2_dim": 8,
        "image_embed_dim": 8,
    }
    model = diffusers.HunyuanVideo15Transformer3DModel(
        **_HEADS, **sizes, num_layers=2, num_refiner_layers=1, rope_axes_dim=(4, 6, 6)
    )
    text, mask = torch.randn(2, text_len, 8), _text_mask(text_len)
    return model, (torch.randn(2, 4, 2, 5, 13), 1000 * _TIME, text, mask, None, text, mask, torch.zeros(2, 3, 8)), {}


def wan_animate():
    face = {"motion_encoder_channel_sizes": {"4": 8, "8": 8}, "motion_encoder_size": 8, "motion_style_dim": 8}
    face |= {"motion_dim": 4, "motion_encoder_dim": 8, "face_encoder_hidden_dim": 8, "face_encoder_num_heads": 2}
    model = diffusers.WanAnimateTransformer3DModel(
        **_HEADS, **_WAN, **face, in_channels=12, latent_channels=4, image_dim=8, inject_face_latents_blocks=2
    )
    inputs = torch.randn(2, 12, 3, 10, 18), 1000 * _TIME, torch.randn(2, _TEXT, 8), torch.randn(2, 3, 8)
    return model, (*inputs, torch.randn(2, 4, 2, 10, 18), torch.randn(2, 3, 5, 8, 8)), {}


def skyreels(**options):
    model = diffusers.SkyReelsV2Transformer3DModel(**_HEADS, **_WAN, in_channels=4, **options)
    return model, (torch.randn(2, 4, 4, 10, 14), 1000 * _TIME, torch.randn(2, _TEXT, 8)), {}


def sd3():
    sizes = {"in_channels": 4, "out_channels": 4, "joint_attention_dim": 8, "caption_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(**_HEADS, **sizes, pooled_projection_dim=8, num_layers=2)
    return model, (torch.randn(2, 4, 20, 26), torch.randn(2, _TEXT, 8), torch.randn(2, 8), 1000 * _TIME), {}


def cogvideox():
    sizes = {"in_channels": 4, "out_channels": 4, "time_embed_dim": 8, "text_embed_dim": 8, "max_text_seq_length": 9}
    model = diffusers.CogVideoXTransformer3DModel(**_HEADS, **sizes, num_layers=2)
    return model, (torch.randn(2, 2, 4, 10, 26), torch.randn(2, _TEXT, 8), 1000 * _TIME), {}


def pixart():
    sizes = {"sample_size": 24, "cross_attention_dim": 32, "caption_channels": 8, "use_additional_conditions": False}
    model = diffusers.PixArtTransformer2DModel(**_HEADS, **sizes, num_layers=2)
    return model, (torch.randn(2, 4, 24, 24), torch.randn(2, _TEXT, 8), 1000 * _TIME), {}


def mochi():
    sizes = {"in_channels": 4, "pooled_projection_dim": 8, "text_embed_dim": 8, "time_embed_dim": 8}
    model = diffusers.MochiTransformer3DModel(**_HEADS, **sizes, num_layers=2)
    return model, (torch.randn(1, 4, 2, 10, 26), torch.randn(1, _TEXT, 8), 1000 * _TIME[:1], _text_mask()[1:]), {}


def omnigen():
    """Its self-attention is marked as cross-attention."""
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    rope = {"long_factor": [1.0] * 8, "short_factor": [1.0] * 8}
    model = diffusers.OmniGenTransformer2DModel(**sizes, num_layers=2, vocab_size=9, pad_token_id=0, rope_scaling=rope)
    inputs = torch.randn(1, 4, 20, 26), _TIME[:1], torch.randint(9, (1, _TEXT)), [], {}
    return model, (*inputs, torch.ones(1, 140, 140), torch.arange(140)[None]), {}


FAMILIES = [
    flux, flux_2, qwen_image, krea_2, minimax_h3, ltx_2, hunyuan_video_1_5, wan_animate, skyreels, sd3, cogvideox,
    pixart, mochi, omnigen,
]  # fmt: skip


def built(family, **options):
    """The model, which has two long attention layers, and a function that gives its output."""
    model, inputs, keywords = family(**options)
    with torch.no_grad():
        for parameter in randomised(model).parameters():
            if not parameter.any():  # Gates that start at zero would hide the attention.
                parameter.normal_(0, 0.3)
    return model, lambda **more: model(*inputs, **keywords, **more, return_dict=False)[0]
