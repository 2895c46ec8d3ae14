"""Decode steps of `generate()` that are compiled, and replayed from CUDA graphs."""
