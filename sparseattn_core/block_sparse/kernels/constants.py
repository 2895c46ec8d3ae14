"""What the kernels and the PyTorch path must agree on. It imports no Triton, so both can import it."""

KEY_TILE = 128  # So many 8-bit keys share a scale, and so do their values.
INT8_LIMIT, FP8_LIMIT = 127, 448
LEAST_VALUE_SCALE = 2.0**-30  # The kernels divide one tile's scale by another's, which must stay finite.
GROUPS_IN_BLOCK = 4  # Of queries, where each group has a correction.
