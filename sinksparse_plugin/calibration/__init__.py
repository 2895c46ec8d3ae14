"""Scoring the blocks of dense calls, and choosing masks from the scores. It knows only tensors."""
