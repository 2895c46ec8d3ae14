"""What the step's kernels agree on."""

import triton
import triton.language as tl

from openattn_plugin.kernels import constants

NO_ERROR = tl.constexpr(constants.NO_ERROR)
NO_SCORE = tl.constexpr(constants.NO_SCORE)
ROW_TILE = tl.constexpr(constants.ROW_TILE)
TOP_SLOTS = tl.constexpr(constants.MAX_TOP_ROWS)
CLUSTER_RANK, CODE_RANK = tl.constexpr(16), tl.constexpr(32)


@triton.jit
def load_query(q, head, scale, SIZE: tl.constexpr):
    return tl.load(q + head * SIZE + tl.arange(0, SIZE)).to(tl.float32) * scale
