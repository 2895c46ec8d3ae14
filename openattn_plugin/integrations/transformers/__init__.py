"""OpenAttention in transformers. This file stays empty, so that `registration` can be imported without torch."""
