"""Tiny random models of the families that differ from Llama in some way that matters to the plugin."""

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

IMAGE = 96  # The token that stands for a patch.
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")}
_LINEAR |= {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
TEXT = {
    "smollm3": {"no_rope_layers": [1, 0]},
    "qwen3_moe": {"num_experts": 4, **_EXPERTS},
    "mixtral": {"num_local_experts": 4},
    "ministral": _WINDOWED,
    "ministral3": {},
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 4096},  # The window holds every test's tokens.
    "glm4": {},
    "gemma3_text": _WINDOWED,
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **_LINEAR},
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.1},
    "olmo2": {},
    "gpt2": {},
}
_CLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_CLIP |= {"image_size": 8, "patch_size": 4}
_QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
_QWEN3 = _QWEN | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
# Each has its language model, its vision tower and its other options. An image makes four tokens.
VISION = {
    "llava": ("llama", _CLIP | {"model_type": "clip_vision_model"}, {"vision_feature_layer": -1}),
    "mistral3": ("mistral", _CLIP | {"model_type": "pixtral", "head_dim": 8, "patch_size": 2}, {}),
    "gemma3": ("gemma3_text", _CLIP, {"mm_tokens_per_image": 4}),
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN | {"fullatt_block_indexes": [0]}, {}),
    "qwen3_vl": ("qwen3_vl_text", _QWEN3, {}),
    "qwen3_5": ("qwen3_5_text", _QWEN3, {}),
}


def _text_options(name, head_dim):
    sizes = {"hidden_size": 2 * head_dim, "intermediate_size": 32, "vocab_size": 97, "head_dim": head_dim}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    options = sizes | heads | tokens | {"initializer_range": 0.1} | TEXT.get(name, {})
    if "_vl_" in name:
        sections = [head_dim // 4, head_dim // 8, head_dim // 8]
        options["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    return options


def model_of(name, head_dim=32, attn_implementation=None, **options):
    if name in VISION:
        text, vision, others = VISION[name]
        vision = vision | {"out_hidden_size": 2 * head_dim} if "qwen" in name else vision
        parts = {"text_config": {"model_type": text, **_text_options(text, head_dim)}, "vision_config": dict(vision)}
        config, auto_class = CONFIG_MAPPING[name](**parts, **others), AutoModelForImageTextToText
        config.image_token_id = IMAGE
    else:
        config, auto_class = AutoConfig.for_model(name, **_text_options(name, head_dim) | options), AutoModelForCausalLM
    return auto_class.from_config(config, attn_implementation=attn_implementation).eval().requires_grad_(False)


def inputs_of(name, length=120):
    """Two sequences, of which one is padded. For a vision model each has an image."""
    token_ids, mask = torch.randint(2, IMAGE, (2, length)), (torch.arange(length) >= torch.tensor([[0], [30]])).long()
    inputs = {"attention_mask": mask}
    if name in VISION:
        token_ids[:, 40:44] = IMAGE
        inputs["pixel_values"], kinds = torch.randn(2, 3, 8, 8), (token_ids == IMAGE).long()
        if "qwen" in name:
            grids = torch.tensor([[1, 4, 4]] * 2)
            inputs |= {"pixel_values": torch.randn(32, 24), "image_grid_thw": grids, "mm_token_type_ids": kinds}
        inputs |= {"mistral3": {"image_sizes": torch.full((2, 2), 8)}, "gemma3": {"token_type_ids": kinds}}.get(
            name, {}
        )
    return token_ids, inputs
