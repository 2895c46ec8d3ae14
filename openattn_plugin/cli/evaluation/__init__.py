"""Sparse decoding against dense on a trained model: what is asked, how it is scored, and how it is shown."""
