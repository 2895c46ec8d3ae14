"""Refusing a model by the feature that the plugin can't honour. `trial.py` finds those that no config shows."""

from typing import Any

from sparseattn_core.errors import UnsupportedError


def refusal(config: Any, feature: str) -> UnsupportedError:
    return UnsupportedError(f"This {config.model_type} model is not supported, since it has {feature}.")


def config_feature(config: Any) -> str | None:
    def has(*names: str) -> bool:
        return any(getattr(x, name, None) for x in (config, config.get_text_config(decoder=True)) for name in names)

    features = {
        "cross-attention": has("is_encoder_decoder", "add_cross_attention", "cross_attention_layers"),
        "latent attention": has("kv_lora_rank"),
        "a cap on the attention's logits": has("attn_logit_softcapping"),
        "attention within chunks": has("attention_chunk_size"),
    }
    return next((feature for feature, is_there in features.items() if is_there), None)


def require_supported(config: Any) -> None:
    """Before the weights load."""
    if feature := config_feature(config):
        raise refusal(config, feature)
