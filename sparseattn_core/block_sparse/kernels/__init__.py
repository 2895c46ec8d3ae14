"""Triton kernels and their launchers. All but `constants` are imported only when they are about to run."""
