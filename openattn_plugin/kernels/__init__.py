"""Triton kernels and their launchers. Imported only when they are about to run."""
