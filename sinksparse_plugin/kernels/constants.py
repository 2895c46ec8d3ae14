"""What the kernels and the PyTorch path must agree on. It imports no Triton, so both can import it."""

SAMPLES = 16  # The queries of each block that stand for it when its errors are scored.
