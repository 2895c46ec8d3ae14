"""Sink-Sparse in diffusers. This file stays empty, so that `processor_access` can be imported without torch."""
