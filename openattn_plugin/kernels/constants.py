"""The numbers that the kernels and the PyTorch path must agree on. It imports no Triton, so both can import it."""

MILLION = 1_000_000  # A budget is held in millionths. As an integer, it rounds alike on the host and in the kernels.
TOKEN_TILE = 512  # A capacity is a whole number of the flat scan's tiles.
NO_SCORE = -(2**15)  # Below every 16-bit score.

# The flat search
MAX_TOP_TOKENS = 16
FLAT_CODE_LIMIT = 127
NO_ERROR = -1e30  # The log of ε = 0. It is finite, so that clusters which all have it weigh the same.
# A query's weights sum to this in magnitude, so that a score, less five bits, fits in 16. A score is then some twenty
# times finer than the codes' rounding, and integers rank alike on every device.
WEIGHT_SUM = 8192
SCORE_SHIFT = 5

# The two-level search
# A cluster's variance says nothing of one odd key in it, and odd keys are often those that queries look for. So a key
# that is far from every centre goes to this cluster, which is always opened.
OUTLIERS = 0
CODE_LIMIT = 7.5  # A coordinate is one of the 16 values from -7.5 to 7.5, times its token's scale.
QUERY_LIMIT = 127  # The scan's queries are int8.
LEAST_SPREAD = 0.1  # In nats. Added to every cluster's spread, for the keys that its variance doesn't describe.
OPENING_SHARE = 1 / 3  # With room for E exact tokens, one may be worth reading if it has this much of 1/E of a weight.
CUTOFF_SHARE = 1 / 2  # The lightest of the E that are read has about this much of 1/E of the clusters' weight.
# For a standard normal variable that is cut off above x, these (slope, middle) fit the variance by a sigmoid, and how
# far the mean drops by a softplus. The share below x is about a sigmoid of x times the last number.
VARIANCE_FIT, DROP_FIT, SHARE_FIT = (1.15, 0.43), (1.6, 0.45), 1.7
LEAST_DISTANCE = -0.5  # In spreads. With the cutoff far below a cluster, any unread tokens are above the cutoff too.
MOST_BOOST = 1.5  # In nats. A proxy's logit is never further above its cluster's mean, as a spread may be overstated.
DIRECTIONS = 4  # The queries' second moment is approximated by its diagonal and so many eigenvectors.
SAMPLE_TOKENS = 16_384  # The clusters are fitted to at most so many keys, which is over 70 for each.
PAGE_BITS = 6
PAGE_SIZE = 2**PAGE_BITS  # The codes in a page of the cluster index. These pages hold no keys or values.
FILL_BITS = PAGE_BITS + 1  # A page's record is its cluster, shifted by this, plus the number of codes in it.
HEAD_DIMS = 64, 128, 256
