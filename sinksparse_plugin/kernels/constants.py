"""What the kernels and the PyTorch path must agree on. It imports no Triton, so both can import it."""

SAMPLES = 16  # The queries of each block that stand for it when its errors are scored.

# Run-time selection
FEATURES = 32
SAMPLE_TOKENS = 512  # The features are fitted to so many queries and keys.
SUBSPACE_ROUNDS = 2
DAMPING = 1e-4  # Of the components' Gram matrix, which is nearly singular.
SQUARINGS = 4  # Of a segment's covariance. That is as good as 16 rounds of power iteration.
MASS_WEIGHT = 0.1  # In a block's score: what its squared mass counts for, beside the square of what pooling misses.
NO_LOGIT = -1e30  # Of no key. It is finite, so that a difference of two is no NaN.
