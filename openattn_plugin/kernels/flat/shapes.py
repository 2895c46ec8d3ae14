"""What the step's kernels agree on."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from openattn_plugin.kernels import constants

NO_ERROR = tl.constexpr(constants.NO_ERROR)
NO_SCORE = tl.constexpr(constants.NO_SCORE)
TOKEN_TILE = tl.constexpr(constants.TOKEN_TILE)
TOP_ITEMS = tl.constexpr(constants.MAX_TOP_TOKENS)
CLUSTER_RANK, CODE_RANK = tl.constexpr(16), tl.constexpr(32)


class IndexTensors(NamedTuple):
    """`FlatIndex` describes the first eight, and `FlatCodebook` the others."""

    layouts: Tensor
    sinks: Tensor
    counts: Tensor
    sums: Tensor
    codes: Tensor
    labels: Tensor
    members: Tensor
    starts: Tensor
    projection: Tensor
    centre: Tensor
    centroids: Tensor
    basis: Tensor
    code_offset: Tensor
    code_step: Tensor


@triton.jit
def load_query(q, head, scale, HEAD_DIM: tl.constexpr):
    return tl.load(q + head * HEAD_DIM + tl.arange(0, HEAD_DIM)).to(tl.float32) * scale
