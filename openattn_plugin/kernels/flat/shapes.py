"""What the step's kernels agree on."""

import triton
import triton.language as tl

from openattn_plugin.ops import settings, storage
from openattn_plugin.ops.flat import allocation, selection

NO_ERROR = tl.constexpr(allocation.NO_ERROR)
NO_SCORE = tl.constexpr(selection.NO_SCORE)
ROW_TILE = tl.constexpr(storage.ROW_TILE)
TOP_SLOTS = tl.constexpr(settings.MAX_TOP_ROWS)
CLUSTER_RANK, CODE_RANK = tl.constexpr(16), tl.constexpr(32)


@triton.jit
def load_query(q, head, scale, SIZE: tl.constexpr):
    return tl.load(q + head * SIZE + tl.arange(0, SIZE)).to(tl.float32) * scale
