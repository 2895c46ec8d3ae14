"""The numbers that the kernels and the PyTorch path must agree on. It imports no Triton, so both can import it."""

KEY_TILE = 64  # So many 8-bit keys share a scale.
INT8_LIMIT = 127
GROUPS_IN_BLOCK = 4  # Of queries, where each group has a correction.
