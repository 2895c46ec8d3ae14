"""Block-sparse attention on (batch, heads, tokens, head dim) tensors: some blocks exactly, and the rest pooled."""
