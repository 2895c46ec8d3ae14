"""Triton kernels and their launchers, which take tensors.

Only `constants` and `kv_view` import no Triton. The others are imported when they are about to run.
"""
