"""OpenAttention for transformers."""
