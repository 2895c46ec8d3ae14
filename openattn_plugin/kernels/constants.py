"""The numbers that the kernels and the PyTorch path must agree on. It imports no Triton, so both can import it."""

MILLION = 1_000_000  # A budget is held in millionths. As an integer, it rounds alike on the host and in the kernels.
ROW_TILE = 512  # A capacity is a whole number of the flat scan's tiles.
NO_SCORE = -(2**15)  # Below every 16-bit score.

# The flat search
MAX_TOP_ROWS = 16
FLAT_CODE_LIMIT = 127
NO_ERROR = -1e30  # The log of ε = 0. It is finite, so that clusters which all have it weigh the same.
# A query's weights sum to this in magnitude, so that a score, less five bits, fits in 16. Its steps are then some
# twenty times finer than the codes' own rounding, and integers rank alike on every device.
WEIGHT_SUM = 8192
SCORE_SHIFT = 5

# The two-level search
# A cluster's variance says nothing of one odd row in it, and odd rows are often those that queries look for. So a row
# beyond its cluster's reach goes to this one, which is always opened.
STRAYS = 0
CODE_LIMIT = 7.5  # A coordinate is one of the 16 values from -7.5 to 7.5, times its row's step.
QUERY_LIMIT = 127  # The scan's queries are int8.
LEAST_SPREAD = 0.1  # In nats. Added to every cluster's, for the rows that its variance doesn't describe.
DIRECTIONS = 4  # Of the queries' moment, which with its diagonal stand for it.
SAMPLE_ROWS = 16_384  # That the clusters are fitted to: over 70 for each.
PAGE_BITS = 6
PAGE_ROWS = 2**PAGE_BITS
FILL_BITS = PAGE_BITS + 1  # A page's record is its cluster, shifted by this, plus the rows in it.
