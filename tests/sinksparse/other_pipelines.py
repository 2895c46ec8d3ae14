"""Whole pipelines round the tiny models of `families.py`."""

import diffusers
import transformers
from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

import sinksparse_plugin as sinksparse
from tests.sinksparse import families
from tests.sinksparse.families import built

_Scheduler = diffusers.FlowMatchEulerDiscreteScheduler


def _tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(sinksparse.small_model_path("small-wan") / "tokenizer")
    tokenizer.model_max_length, tokenizer.chat_template = 9, "{% for x in messages %}{{ x.content }}{% endfor %}"
    return tokenizer


def _t5(tokenizer):
    config = transformers.T5Config(vocab_size=len(tokenizer), d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    return transformers.T5EncoderModel(config).eval()


def _text_sizes(tokenizer):
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    return sizes | {"num_attention_heads": 1, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 2}


def _qwen_sizes(tokenizer):
    return _text_sizes(tokenizer) | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}


def flux_pipeline():
    tokenizer = _tokenizer()
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(**_text_sizes(tokenizer))).eval()
    vae = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4, latent_channels=1, shift_factor=0.0)
    pipe = diffusers.FluxPipeline(
        _Scheduler(), vae, clip, tokenizer, _t5(tokenizer), tokenizer, built(families.flux)[0]
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def qwen_image_pipeline():
    tokenizer, vision = _tokenizer(), {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_qwen_sizes(tokenizer), vision_config=vision | {"out_hidden_size": 8}
    )
    text = transformers.Qwen2_5_VLForConditionalGeneration(config)
    sizes = {"base_dim": 4, "z_dim": 1, "dim_mult": [1, 2], "num_res_blocks": 1, "temperal_downsample": [False]}
    vae = diffusers.AutoencoderKLQwenImage(**sizes, latents_mean=[0.0], latents_std=[1.0])
    return diffusers.QwenImagePipeline(_Scheduler(), vae, text, tokenizer, built(families.qwen_image)[0])


def hunyuan_video_pipeline():
    tokenizer, guider = _tokenizer(), diffusers.ClassifierFreeGuidance(6.0)
    text = transformers.Qwen2_5_VLTextModel(transformers.Qwen2_5_VLTextConfig(**_qwen_sizes(tokenizer)))
    ratios = {"spatial_compression_ratio": 2, "temporal_compression_ratio": 2}
    vae = diffusers.AutoencoderKLHunyuanVideo15(
        latent_channels=4, block_out_channels=(8, 8), layers_per_block=1, **ratios
    )
    model = built(families.hunyuan_video_1_5, in_channels=9)[0]
    text_2 = transformers.T5EncoderModel(_t5(tokenizer).config)
    return diffusers.HunyuanVideo15Pipeline(text, tokenizer, model, vae, _Scheduler(), text_2, tokenizer, guider)


def ltx_2_pipeline():
    tokenizer, vision = _tokenizer(), {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=_text_sizes(tokenizer) | {"head_dim": 8}, vision_config=vision | {"num_attention_heads": 1}
    )
    sizes = {"num_attention_heads": 1, "attention_head_dim": 8, "num_layers": 1, "num_learnable_registers": None}
    connectors = {f"{kind}_connector_{name}": size for kind in ("video", "audio") for name, size in sizes.items()}
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=4, block_out_channels=(8,), down_block_types=("LTX2VideoDownBlock3D",), patch_size=1,
        decoder_block_out_channels=(8,), layers_per_block=(1, 1), decoder_layers_per_block=(1, 1),
        spatio_temporal_scaling=(True,), decoder_spatio_temporal_scaling=(True,), downsample_type=("spatiotemporal",),
        upsample_residual=(False,), upsample_factor=(1,),
    )  # fmt: skip
    return diffusers.LTX2Pipeline(
        _Scheduler(),
        vae,
        diffusers.AutoencoderKLLTX2Audio(base_channels=4, latent_channels=2, mel_bins=8, num_res_blocks=1),
        transformers.Gemma3ForConditionalGeneration(config),
        tokenizer,
        LTX2TextConnectors(caption_channels=8, text_proj_in_factor=3, **connectors),
        built(families.ltx_2)[0],
        LTX2Vocoder(in_channels=16, hidden_channels=32),
    )
