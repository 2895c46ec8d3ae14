"""Operators on (batch, heads, tokens, head size) tensors. They know nothing of models."""
