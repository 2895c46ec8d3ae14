"""One self-attention layer's call, from its projections to its output. It knows only tensors."""
