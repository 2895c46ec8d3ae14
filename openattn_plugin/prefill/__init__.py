"""Attention over a prompt, sparse or dense, one sequence at a time."""
